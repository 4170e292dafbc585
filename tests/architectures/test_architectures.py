import sys
import textwrap
from unittest import mock

import deepspeed
import pytest
import tiny
import torch
import transformers as tf
from harness import same, saved, weights
from torch import nn

import ds_peft_patch
from ds_peft_patch.architectures import registry
from ds_peft_patch.architectures.registry import is_uniform
from ds_peft_patch.weights import gather

pytestmark = pytest.mark.versions


def gathers_in(call):
    with mock.patch.object(gather, "request", wraps=gather.request) as request:
        call()
    return request.call_count


def llama_block():
    model = tiny.llama().model
    x, positions = tiny.noise(1, 3, 32), torch.arange(3, device=tiny.device())[None]
    return model.layers[0], (x,), {"position_embeddings": model.rotary_emb(x, positions), "attention_mask": None}


def easyanimate_block():
    return tiny.easyanimate().transformer_blocks[0], (tiny.noise(1, 4, 32), tiny.noise(1, 3, 32), tiny.noise(1, 8)), {}


def qwen2_vl_block():
    return next(m for m in tiny.qwen2_vl().modules() if type(m).__name__ == "PatchMerger"), (tiny.noise(4, 16),), {}


def video_llava_block():
    projector = next(m for m in tiny.video_llava().modules() if type(m).__name__.endswith("Projector"))
    return projector, (tiny.noise(4, 16),), {}


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("name", ["llama", "easyanimate", "qwen2_vl", "video_llava"])
def test_entry_makes_its_block_one_gather(job, name, monkeypatch):
    block, args, kwargs = globals()[f"{name}_block"]()
    _, model = job.configure(zero={"stage3_max_reuse_distance": 0}).module_pair(lambda: block)
    assert gathers_in(lambda: model(*args, **kwargs)) == 1
    monkeypatch.delitem(registry._architectures, name)
    assert gathers_in(lambda: model(*args, **kwargs)) > 1


class Custom(tiny.LlamaForCausalLM):
    pass


@pytest.mark.parametrize(
    ("build", "uniform"),
    [
        (tiny.llama, True),
        (lambda: tiny.lora(tiny.llama()), True),
        (tiny.qwen2_vl, False),
        (lambda: Custom(tf.LlamaConfig(**tiny.TEXT)), False),
    ],
)
def test_which_models_are_uniform(build, uniform):
    assert is_uniform(build()) == uniform


def test_entry_point_registers_an_architecture(tmp_path, monkeypatch):
    source = "import ds_peft_patch as d\nregister = lambda: d.register_architecture('x', models='Custom', uniform=True)"
    (tmp_path / "other_package.py").write_text(source)
    (info := tmp_path / "other_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other_package\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{registry.ENTRY_POINTS}]\nx = other_package:register\nbad = no_such:f\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_architectures", dict(registry._architectures))
    registry.load_entry_points.cache_clear()
    with pytest.warns(ds_peft_patch.PatchWarning, match="'bad' could not be registered"):
        assert is_uniform(Custom(tf.LlamaConfig(**tiny.TEXT)))


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True, "torch_dtype": torch.bfloat16}])
def test_diffusers_loads_and_saves_partitioned(job, options):
    torch.manual_seed(0)
    cls, path = tiny.EasyAnimateTransformer3DModel, job.save(tiny.easyanimate())
    plain = cls.from_pretrained(path, **options)
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        model = cls.from_pretrained(path, **options)
    assert all(hasattr(param, "ds_id") for param in model.parameters())
    same(weights(model), weights(plain), 0)
    assert model.num_parameters() == plain.num_parameters()
    model.save_pretrained(job.folder / "again", max_shard_size="50KB", variant="v")
    same(weights(cls.from_pretrained(job.folder / "again", variant="v", **options)), weights(plain), 0)


@pytest.mark.zero3(world_size=2)
def test_lora_network_of_the_original_repository(job):
    """The repository is no package, so this is a network of its shape under its name."""
    root = job.folder / str(job.rank)
    (root / "easyanimate/utils").mkdir(parents=True)
    source = """
        from safetensors.torch import save_file
        from torch import nn

        class LoRANetwork(nn.Sequential):
            def save_weights(self, file, dtype, metadata):
                save_file({key: value.to(dtype) for key, value in self.state_dict().items()}, file, metadata)
    """
    (root / "easyanimate/utils/lora_utils.py").write_text(textwrap.dedent(source))
    sys.path.insert(0, str(root))
    from easyanimate.utils.lora_utils import LoRANetwork

    plain, network = job.module_pair(lambda: LoRANetwork(nn.Linear(5, 2), nn.Linear(2, 5)))
    job.engine(network)
    if job.rank == 0:
        network.save_weights(str(job.folder / "lora.safetensors"), torch.float32, None)
        same(saved(job.folder), plain.state_dict(), 0)
    torch.distributed.barrier()
