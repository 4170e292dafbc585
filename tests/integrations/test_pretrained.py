import concurrent.futures
import time

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from accelerate import PartialState
from harness import gathered_names, same, weights
from torch import nn

import ds_peft_patch

pytestmark = pytest.mark.versions


def is_whole(model):
    return not any(hasattr(param, "ds_id") for param in model.parameters())


@pytest.mark.zero3(world_size=3)
def test_ranks_that_load_without_the_others_get_a_whole_model(job):
    plain, _ = job.pair()
    options = {"input_ids": tiny.ids(), "max_new_tokens": 2, "do_sample": False}
    want = plain.generate(**options)
    with job.zero3():
        for loaders in ([0], [1, 2]):
            if job.rank in loaders:
                model = type(plain).from_pretrained(job.folder / "base").to(tiny.device())
                assert is_whole(model)
                assert is_whole(tiny.tf.AutoModel.from_config(plain.config))
                same(model.generate(**options), want, 0)
            dist.barrier()
        assert not is_whole(type(plain).from_pretrained(job.folder / "base"))


@pytest.mark.zero3(world_size=3, timeout=40)
@pytest.mark.parametrize("loaders", [[0], [1], [0, 2]])
def test_ranks_load_alone_before_anything_is_partitioned(job, loaders):
    plain = job.plain(type(model := tiny.llama()), job.save(model))
    with job.zero3():
        if job.rank in loaders:
            for _ in range(2):
                model = type(plain).from_pretrained(job.folder / "base")
                assert is_whole(model)
                job.same_weights(model, plain)
        dist.barrier()
        time.sleep(job.rank)  # A rank that is only late is waited for.
        model = type(plain).from_pretrained(job.folder / "base")
    assert not is_whole(model)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=3, timeout=40)
@pytest.mark.parametrize("connected", [False, True])
def test_main_process_loads_first_and_all_train(job, connected):
    if connected:
        job.partition(nn.Linear(3, 3))
    plain = tiny.lora(job.plain(type(model := tiny.llama()), job.save(model)))
    with job.zero3():
        with PartialState(cpu=True).main_process_first():
            model = tiny.LlamaForCausalLM.from_pretrained(job.folder / "base")
        job.train(job.engine(model := tiny.lora(model)))
    job.train_plain(plain)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("build", [tiny.llama, tiny.mixtral, tiny.gpt2])
def test_loading_inside_a_plain_init(job, build):
    plain = job.plain(type(model := build()), job.save(model))
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        model = type(plain).from_pretrained(job.folder / "base")
    assert not is_whole(model)
    assert not gathered_names(model)
    job.same_weights(model, plain)
    same(model(tiny.ids()).logits, plain(tiny.ids()).logits)


@pytest.mark.zero3(world_size=2)
def test_other_number_of_labels(job):
    plain = job.plain(type(model := tiny.classifier(num_labels=3)), job.save(model))
    with job.zero3():
        model = type(plain).from_pretrained(job.folder / "base", num_labels=50, ignore_mismatched_sizes=True)
    job.same_weights(model.model, plain.model)
    assert weights(model)["score.weight"].std().item() == pytest.approx(plain.config.initializer_range, rel=0.1)


@pytest.mark.zero3(world_size=2)
def test_tensor_is_built_from_values_inside_init(job):
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        values, shaped = (
            [torch.Tensor([0.5]), torch.Tensor([2])],
            [torch.Tensor(2, 3), torch.Tensor(torch.Size([2, 3]))],
        )
    same(values, [torch.tensor([0.5]), torch.tensor([2.0])], 0)
    assert [tensor.shape for tensor in shaped] == [(2, 3)] * 2


@pytest.mark.zero3(world_size=2)
def test_init_builds_in_the_dtype_that_it_is_given(job):
    plain = job.plain(tiny.LlamaForCausalLM, job.save(tiny.llama()))
    with deepspeed.zero.Init(config_dict_or_path=job.config, dtype=torch.float32):
        model = type(plain).from_pretrained(job.folder / "base")
    assert not is_whole(model)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_unpartitioned(job):
    plain, _ = job.pair()
    with job.zero3(), deepspeed.zero.Init(config_dict_or_path=job.config):
        with ds_peft_patch.unpartitioned():
            models = [type(plain).from_pretrained(job.folder / "base"), nn.Linear(3, 3)]
        assert not is_whole(nn.Linear(3, 3))
    assert all(map(is_whole, models))
    same(models[0].state_dict(), plain.state_dict(), 0)
    assert models[1].weight.dtype == torch.float32


@pytest.mark.zero3(world_size=2)
def test_parameter_that_init_has_missed_is_loaded_on_every_rank(job):
    """BLIP-2 gives its attention a bias once the layer is finished."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

    def build():
        model = tiny.tf.Blip2VisionModel(tiny.tf.Blip2VisionConfig(**sizes, image_size=4, patch_size=2))
        nn.init.normal_(model.encoder.layers[0].self_attn.qkv.bias)
        return model

    plain = job.plain(tiny.tf.Blip2VisionModel, job.save(build()))
    with job.zero3():
        model, _ = type(plain).from_pretrained(job.folder / "base", output_loading_info=True)
    assert not is_whole(model)
    job.same_weights(model, plain)


@pytest.mark.skipif(tiny.tf.__version__ < "5", reason="transformers 4 renames no keys under ZeRO-3")
@pytest.mark.zero3(world_size=2)
def test_key_that_a_renaming_matches_by_accident(job):
    nn.init.normal_((model := tiny.llama()).model.norm.weight)
    options = {"key_mapping": {r"\.norm\.": ".kv_norm."}}
    plain = type(model).from_pretrained(job.save(model), **options)
    with job.zero3():
        model = type(plain).from_pretrained(job.folder / "base", **options)
    assert plain.model.norm.weight.std() > 0
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_model_that_every_rank_loads_in_a_thread_is_partitioned(job):
    plain, _ = job.pair()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        job.same_weights(pool.submit(job.partitioned, type(plain), job.folder / "base").result(), plain)
