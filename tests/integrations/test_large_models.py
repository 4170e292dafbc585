"""Models that their own loaders would leave whole on every rank."""

import importlib
import multiprocessing
import sys
import time

import pytest
import tiny
import torch
import torch.distributed as dist
import transformers as tf
from harness import MemoryPeak, await_file, gathered_names, same, weights

import ds_peft_patch
from ds_peft_patch.ranks import early

pytestmark = pytest.mark.versions
# As EasyAnimate's does, it asks the state dict for shapes, and has a way through the meta device.
LOADER = """
import torch, tiny
from safetensors.torch import load_file

class EasyAnimateTransformer3DModel(type(tiny.easyanimate())):
    @classmethod
    def from_pretrained_2d(cls, path, low_cpu_mem_usage=False, torch_dtype=torch.bfloat16):
        state = load_file(path / "diffusion_pytorch_model.safetensors")
        with torch.device("meta" if low_cpu_mem_usage else "cpu"):
            model = cls.from_config(cls.load_config(path))
        shapes = {key: value.size() for key, value in model.state_dict().items()}
        model.load_state_dict({k: v for k, v in state.items() if shapes[k] == v.size()}, False, low_cpu_mem_usage)
        return model.to(torch_dtype)
"""


def in_four_bits(path, storage=torch.float32):
    config = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=storage)
    return tiny.LlamaForCausalLM.from_pretrained(path, quantization_config=config, torch_dtype=torch.float32)


def is_partitioned(model):
    return {hasattr(param, "ds_id") for param in model.parameters()}


four_bit = pytest.mark.skipif(tiny.OLD_STACK, reason="this bitsandbytes or transformers needs a GPU for 4 bits")


@four_bit
@pytest.mark.cpu("bitsandbytes does not know the stand-in")
@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("prequantized", [False, True])
def test_four_bit_model_is_partitioned_as_it_loads(job, prequantized):
    path = job.save(tiny.llama(hidden_size=64, intermediate_size=128, tie_word_embeddings=True))
    plain, whole = in_four_bits(path), []
    path = job.save(plain, "packed") if prequantized else path

    def count(_, __, param):
        whole.append(sum(hasattr(each, "quant_state") and not hasattr(each, "ds_id") for each in seen))
        seen.extend([param] * (getattr(param, "quant_state", None) is not None))

    seen = []
    with job.zero3(), torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = in_four_bits(path)
    assert (len(seen), max(whole)) == (14, 0)
    assert is_partitioned(model) == {True}
    assert not gathered_names(model)
    plain, model = (tiny.lora(tiny.peft.prepare_model_for_kbit_training(each)) for each in (plain, model))
    job.train_plain(plain)
    job.train(job.engine(model))
    same(*({name: value for name, value in weights(each).items() if "lora_" in name} for each in (model, plain)))


@four_bit
@pytest.mark.cpu("bitsandbytes does not know the stand-in")
@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("how", ["in turn", "in turn, by a file", "as bytes"])
def test_four_bit_model_stays_whole_where_it_must(job, how):
    path, early.BRIEF = job.save(tiny.llama(hidden_size=64, intermediate_size=128)), 1
    with job.zero3():
        if job.rank and how != "as bytes":
            dist.barrier() if how == "in turn" else await_file(job.folder / "loaded")
        began, model = time.monotonic(), in_four_bits(path, torch.uint8 if how == "as bytes" else torch.float32)
        if not job.rank and how != "as bytes":
            dist.barrier() if how == "in turn" else (job.folder / "loaded").touch()
    assert is_partitioned(model) == {False}
    assert time.monotonic() - began < 30
    dist.barrier()


@pytest.mark.zero3(world_size=2)
def test_easyanimates_loader_partitions(job):
    (package := job.folder / f"source{job.rank}/easyanimate/models").mkdir(parents=True)
    (package / "transformer3d.py").write_text(LOADER)
    sys.path.insert(0, str(package.parents[1]))
    load = importlib.import_module("easyanimate.models.transformer3d").EasyAnimateTransformer3DModel.from_pretrained_2d
    plain = load(path := job.save(tiny.easyanimate()))
    with job.zero3():
        for model in (load(path), load(path, low_cpu_mem_usage=True)):
            assert all(is_partitioned(model)), ds_peft_patch.status()["easyanimate"]
            same(weights(model), weights(plain), 0)
        if job.rank == 0:  # to validate
            (alone := load(path)).load_state_dict(model.state_dict())
            assert is_partitioned(alone) == {False}
            same(weights(alone), weights(plain), 0)
        dist.barrier()
        with ds_peft_patch.unpartitioned():
            assert is_partitioned(load(path)) == {False}


@pytest.mark.skipif(tiny.OLD_STACK, reason="this transformers keeps a module for each expert")
@pytest.mark.cpu("reads the host's memory")
@pytest.mark.zero3(world_size=3)
def test_experts_load_within_a_ranks_share(job):
    if job.rank == 0:
        build = lambda: tiny.mixtral(hidden_size=256, intermediate_size=512, num_hidden_layers=32)  # noqa: E731
        (
            writer := multiprocessing.get_context("fork").Process(target=lambda: build().save_pretrained(job.folder))
        ).start()
        writer.join()
    dist.barrier()
    with MemoryPeak() as peak:
        job.partitioned(tf.MixtralForCausalLM, job.folder)
    assert peak.bytes < 0.6 * sum(path.stat().st_size for path in job.folder.glob("*.safetensors"))


@pytest.mark.zero3(world_size=2)
def test_adapters_are_blended_by_svd_after_training(job):
    plain, model, _ = job.trained()
    for each in (plain, model):
        each.add_weighted_adapter(["default"], [0.7], "blend", combination_type="svd")
        each.set_adapter("blend")
    with torch.no_grad():
        same(model(tiny.ids()).logits, plain(tiny.ids()).logits, 1e-4)


@pytest.mark.skipif(tiny.OLD_STACK, reason="this PEFT has no trainable tokens")
@pytest.mark.zero3(world_size=2)
def test_trainable_tokens_after_a_resize(job):
    plain, model = job.pair()
    plain.resize_token_embeddings(92, mean_resizing=False)
    plain = tiny.lora(plain, trainable_token_indices=[4, 91])
    with job.zero3():
        model.resize_token_embeddings(92, mean_resizing=False)
        model = tiny.lora(model, trainable_token_indices=[4, 91])
    with torch.no_grad():
        same(*(each(tiny.ids()).logits[..., :89] for each in (job.engine(model), plain)))
