"""The jobs. Each builds what it needs and yields the plugin's way beside the best way without it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import peft
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

import ds_peft_patch
from benchmarks.floor import start_gather
from benchmarks.measure import compute_device
from benchmarks.sizes import SIZES
from ds_peft_patch.weights.finding import weights_among
from ds_peft_patch.weights.weight import Weight
from ds_peft_patch.wrapping import replaced


@dataclasses.dataclass
class Job:
    name: str
    against: str
    plugin: Callable[[], Any]
    recipe: Callable[[], Any]  # run with the plugin disabled
    floor: Callable[[], Any] | None = None  # a bare all-gather of the bytes needed, plus the bare arithmetic
    result: Callable[[Any], Any] = lambda value: value  # what must be equal; not timed
    reset: Callable[[], Any] = lambda: None
    repeats: int = 1  # times the usual number, for jobs that are short or whose ratio is close to 1


@dataclasses.dataclass
class Bench:
    size: str
    dtype: torch.dtype
    lora_rank: int
    width: int  # of the model for training steps
    layers: int

    def config(self, **zero: Any) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            "zero_optimization": {"stage": 3, **zero},
        }

    def llama(self, layers: int | None = None, partitioned: bool = True, **zero: Any) -> Any:
        vocabulary, hidden, mlp, depth, _ = SIZES[self.size]
        sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": mlp}
        config = LlamaConfig(
            **sizes, num_hidden_layers=layers or depth, num_attention_heads=hidden // 64, use_cache=False
        )
        torch.manual_seed(0)
        with deepspeed.zero.Init(config_dict_or_path=self.config(**zero), enabled=partitioned):
            return LlamaForCausalLM(config).to(compute_device(), self.dtype).requires_grad_(False).eval()

    def lora_engine(self) -> tuple[Any, Any]:
        config = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(self.llama(), config, autocast_adapter_dtype=False)
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.0)
        settings = self.config(stage3_param_persistence_threshold=0, reduce_bucket_size=5 * 10**7)
        return model, deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]

    def ids(self, length: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(dist.get_rank())
        return torch.randint(SIZES[self.size].vocabulary, (1, length), generator=generator).to(compute_device())

    def bare_gather(self, elements: int, times: int = 1) -> Callable[[], None]:
        """Into a buffer that exists already."""
        rows = torch.zeros(
            dist.get_world_size(), -(-elements // dist.get_world_size()), dtype=self.dtype, device=compute_device()
        )

        def run() -> None:
            for _ in range(times):
                for work in start_gather(rows):
                    work.wait()

        return run


def _elements(params: Any) -> int:
    return sum(getattr(param, "ds_numel", param.numel()) for param in params)


def lookup(bench: Bench) -> Iterator[Job]:
    table, ids = bench.llama(layers=1).model.embed_tokens, bench.ids(512)

    def recipe() -> Any:
        with GatheredParameters(table.weight):
            return table(ids)

    floor = bench.bare_gather(512 * table.embedding_dim)
    yield Job("look up 512 tokens", "GatheredParameters on the table", lambda: table(ids), recipe, floor, repeats=2)


def adapter(bench: Bench) -> Iterator[Job]:
    model, engine = bench.lora_engine()
    params = [param for param in model.parameters() if param.requires_grad]

    def state(**given: Any) -> Any:
        return peft.get_peft_model_state_dict(model, **given)  # Looked up now, as disabling the plugin rebinds it.

    def gather_once() -> Any:
        with GatheredParameters(params):
            return state()

    def consolidate() -> Any:
        whole = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
        return whole and state(state_dict=whole)

    def on_rank_0(value: Any) -> Any:
        return None if dist.get_rank() else value

    floor = bench.bare_gather(_elements(params))
    yield Job("adapter state dict", "one GatheredParameters", state, gather_once, floor, repeats=5)
    yield Job("adapter state dict", "Trainer's consolidation", state, consolidate, floor, on_rank_0)
    yield from _merges(model, floor)


def _merges(model: Any, gather_adapter: Callable[[], None]) -> Iterator[Job]:
    base, config = model.get_base_model(), model.peft_config
    layers = {name: layer for name, layer in base.named_modules() if isinstance(layer, LoraLayer)}
    weights: list[Weight] = [weights_among([layer.base_layer.weight])[0] for layer in layers.values()]
    originals = [weight.shard.clone() for weight in weights]

    def reset() -> None:
        for (name, layer), weight, original in zip(layers.items(), weights, originals, strict=True):
            base.set_submodule(name, layer)
            layer.merged_adapters.clear()
            weight.shard.copy_(original)
        base.peft_config = config

    def layer_by_layer() -> None:
        for layer in layers.values():
            with GatheredParameters(list(layer.parameters()), modifier_rank=0):
                layer.merge()

    def floor() -> None:
        gather_adapter()
        for layer, weight in zip(layers.values(), weights, strict=True):
            rows, rank = len(weight.shard) // layer.in_features, layer.r["default"]
            shard = weight.shard[: rows * layer.in_features].view(rows, layer.in_features)
            shard.addmm_(shard.new_zeros(rows, rank), shard.new_zeros(rank, layer.in_features))

    def merge_and_unload() -> None:
        layer_by_layer()
        model.unload()

    common: dict[str, Any] = {
        "floor": floor,
        "repeats": 2,
        "reset": reset,
        "result": lambda _: [weight.shard.clone() for weight in weights],
    }
    yield Job("merge_adapter", "layer by layer", lambda: model.merge_adapter(), layer_by_layer, **common)
    yield Job("merge_and_unload", "layer by layer", lambda: model.merge_and_unload(), merge_and_unload, **common)


def frozen(bench: Bench) -> Iterator[Job]:
    """No weight is kept between passes, as when the budget has gone to the model that trains."""
    model, ids = bench.llama(stage3_max_reuse_distance=0), bench.ids(128)
    engine = deepspeed.initialize(model=copy.deepcopy(model), config=bench.config(stage3_max_reuse_distance=0))[0]
    depth, small = len(model.model.layers), bench.llama(layers=1, partitioned=False)
    small.model.layers.extend([small.model.layers[0]] * (depth - 1))
    small.config.num_hidden_layers = depth
    if hasattr(small.config, "layer_types"):
        small.config.layer_types *= depth
    block, head = (
        bench.bare_gather(_elements(small.model.layers[0].parameters()), depth),
        bench.bare_gather(small.lm_head.weight.numel()),
    )

    @torch.no_grad()
    def forward(runner: Any) -> Any:
        return runner(input_ids=ids).logits

    ours, theirs = (functools.partial(forward, runner) for runner in (model, engine))
    yield Job("frozen forward, 128 tokens", "a second engine", ours, theirs, lambda: (block(), head(), forward(small)))
    inputs = torch.randn(
        1, 128, model.config.hidden_size, dtype=bench.dtype, device=compute_device(), requires_grad=True
    )

    def backward() -> Any:
        return torch.autograd.grad(model(inputs_embeds=inputs).logits.float().square().mean(), inputs)

    def backward_gathered() -> Any:
        with GatheredParameters(list(model.parameters())):
            return backward()

    def floor() -> None:
        for _ in range(2):
            block()
            head()
        with replaced(torch.nn.functional, "linear", torch._C._nn.linear):
            torch.autograd.grad(small(inputs_embeds=inputs).logits.float().square().mean(), inputs)

    yield Job("frozen forward and backward", "gathering the whole model", backward, backward_gathered, floor)


def save(bench: Bench) -> Iterator[Job]:
    model = bench.llama()
    folders = [tempfile.mkdtemp()]
    own = folders[0]
    dist.broadcast_object_list(folders)
    shard = max(param.ds_numel for param in model.parameters()) * bench.dtype.itemsize

    def write() -> None:
        model.save_pretrained(folders[0], max_shard_size=shard)

    def recipe() -> None:
        with GatheredParameters(list(model.parameters())):
            if dist.get_rank() == 0:
                write()

    def sums(_: Any) -> Any:
        files = [os.path.join(own, name) for name in os.listdir(own) if name.endswith(".safetensors")]
        return {key: value.double().sum() for file in files for key, value in load_file(file).items()}

    yield Job("save the whole model", "gathering the whole model", write, recipe, None, sums, lambda: _empty(own))
    shutil.rmtree(own)


def _empty(folder: str) -> None:
    shutil.rmtree(folder)
    os.mkdir(folder)


def idle(bench: Bench) -> Iterator[Job]:
    """What the plugin costs those who do not need it."""
    table, ids = torch.nn.Embedding(100, SIZES[bench.size].hidden, device=compute_device()), bench.ids(1) % 100

    def lookups() -> Any:
        for _ in range(9999):
            table(ids)
        return table(ids)

    def importing(module: str) -> Callable[[], Any]:
        return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True).returncode

    yield Job("10,000 unpartitioned lookups", "plugin off", lookups, lookups, repeats=3)
    yield Job(
        f"python -c 'import {ds_peft_patch.__name__}'", "import wrapt", importing("ds_peft_patch"), importing("wrapt")
    )
