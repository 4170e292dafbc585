"""Jobs for ordinary tensor code on partitioned weights, and for what that ability costs a training step."""

from __future__ import annotations

import collections
import copy
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import deepspeed
import peft
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters

from benchmarks.jobs import Bench, Job
from benchmarks.sizes import SIZES
from ds_peft_patch.step import phases
from ds_peft_patch.weights.finding import weights_among
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.tensor import intercept
from ds_peft_patch.wrapping import as_wrapper, wrapped

Move = Callable[[torch.Tensor, torch.Tensor], object]
_MOVES: dict[str, Move] = {
    "lerp_": lambda slow, fast: slow.data.lerp_(fast.data, 0.01),
    "mul_ and add_": lambda slow, fast: slow.data.mul_(0.99).add_(fast.data, alpha=0.01),
}


def tensors(bench: Bench) -> Iterator[Job]:
    model = bench.llama()
    average = copy.deepcopy(model)
    pairs = list(zip(average.parameters(), model.parameters(), strict=True))
    shards = [weight.shard for weight in weights_among(average.parameters())]

    def on_pairs(move: Move) -> None:
        for pair in pairs:
            move(*pair)

    def on_gathered_pairs(move: Move) -> None:
        for pair in pairs:
            with GatheredParameters(pair, modifier_rank=0):
                if dist.get_rank() == 0:
                    move(*pair)

    def on_shards(move: Move) -> None:
        for slow, fast in zip(shards, weights_among(model.parameters()), strict=True):
            move(slow, fast.shard)

    for name, move in _MOVES.items():
        yield Job(
            f"EMA step by {name}",
            "GatheredParameters on each pair",
            functools.partial(on_pairs, move),
            functools.partial(on_gathered_pairs, move),
            functools.partial(on_shards, move),
            result=lambda _: [shard.sum() for shard in shards],
            reset=lambda: [shard.fill_(0.5) for shard in shards],
        )

    def norm_gathered(param: torch.Tensor) -> torch.Tensor:
        with GatheredParameters(param):
            return param.norm()

    yield Job(
        "norm of every weight",
        "GatheredParameters on each",
        lambda: [param.norm() for param in model.parameters()],
        lambda: [norm_gathered(param) for param in model.parameters()],
        floor=lambda: [shard.norm() for shard in shards],
        result=lambda norms: torch.stack(norms).log() / 100,  # An fp32 sum of millions of squares is good to 1e-3.
    )
    yield from _state_dict(model)


def _state_dict(model: torch.nn.Module) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, "state.pt")

        def write() -> None:
            if dist.get_rank() == 0:
                torch.save(model.state_dict(), file)
            dist.barrier()

        def recipe() -> None:
            with GatheredParameters(list(model.parameters())):
                write()

        def sums(_: None) -> Any:
            return None if dist.get_rank() else {key: v.double().sum() for key, v in torch.load(file).items()}

        yield Job("torch.save of the state dict on rank 0", "gathering the whole model", write, recipe, result=sums)


def interception(bench: Bench) -> Iterator[Job]:
    """The cost is below a step's noise. So count the intercepted calls in a step, and make as many on their own."""
    config = peft.LoraConfig(r=bench.lora_rank, target_modules="all-linear", init_lora_weights=False)
    model, size = peft.get_peft_model(bench.llama(), config, autocast_adapter_dtype=False), SIZES[bench.size]
    settings = bench.config(  # Trainer's "auto" values, with room for an eighth of the model as 1e9 gives for 8B
        stage3_param_persistence_threshold=10 * size.hidden,
        stage3_prefetch_bucket_size=int(0.9 * size.hidden**2),
        reduce_bucket_size=size.hidden**2,
        stage3_max_live_parameters=size.total // 8,
        stage3_max_reuse_distance=size.total // 8,
    )
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.0)
    engine, ids = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0], bench.ids(32)

    def step() -> None:
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()

    for _ in range(2):
        step()
    with deepspeed.zero.Init(config_dict_or_path=bench.config()):
        spare = torch.nn.Linear(2, 2).weight
    stand_in = SimpleNamespace(hot=lambda: None, release=lambda param_list, has_been_updated=False: None)
    with (
        wrapped(stand_in, "hot", as_wrapper(phases._on_placeholders, stand_in.hot)),
        wrapped(stand_in, "release", as_wrapper(intercept._release, stand_in.release)),
    ):
        once = _single_calls(spare, stand_in)
        counts = _count(step, once)

        def replay() -> None:
            for function, count in counts.items():
                call = once[function]
                for _ in range(count):
                    call()

        yield Job(f"the {counts.total():,} intercepted calls of a step", "that step, plugin off", replay, step)
    engine.destroy()


class _NoWork(torch._C._FunctionBase):
    @classmethod
    def apply(cls, *_: object) -> None:
        return None


class _Idle(torch.autograd.function._SingleLevelFunction, _NoWork):
    """Its `apply` is the interception, without autograd's own work behind it."""


def _single_calls(spare: torch.nn.Parameter, stand_in: SimpleNamespace) -> dict[Any, Callable[[], object]]:
    """For each way into the interception, a call that costs at least what it adds."""
    ordinary = torch.nn.Parameter(torch.empty(0))

    def use() -> None:
        with raw():
            spare.ds_active_sub_modules.add(0)
            spare.ds_active_sub_modules.discard(0)

    return {
        intercept._torch_function: lambda: spare.dtype,
        intercept.callers.is_deepspeed: intercept.callers.is_deepspeed,
        intercept.Interceptor.discard: use,
        intercept.Interceptor.clear: lambda: spare.ds_active_sub_modules.clear(),
        intercept._get_data: lambda: ordinary.data,
        intercept._set_data: lambda: setattr(ordinary, "data", ordinary),
        intercept._apply: lambda: _Idle.apply(None),
        intercept.after_fetch: stand_in.hot,
        intercept._release: lambda: stand_in.release([spare]),
    }


def _count(step: Callable[[], None], functions: dict[Any, Any]) -> collections.Counter[Any]:
    by_code = {function.__code__: function for function in functions}
    counts: collections.Counter[Any] = collections.Counter()

    def profile(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in by_code:
            counts[by_code[frame.f_code]] += 1

    sys.setprofile(profile)
    try:
        step()
    finally:
        sys.setprofile(None)
    return counts
