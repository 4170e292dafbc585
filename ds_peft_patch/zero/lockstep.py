"""An engine's gathers when ranks may run different modules. `gradients` does the same for its reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ds_peft_patch import settings
from ds_peft_patch.architectures.uniformity import is_uniform
from ds_peft_patch.errors import warn_once
from ds_peft_patch.patching import replaced
from ds_peft_patch.zero import gradients, reads, shards, transfer
from ds_peft_patch.zero.engines import Engine


def start_if_needed(engine: Engine, deepspeed: Any, patch_failure: str) -> None:
    params = shards.partitioned_in(engine.root)
    wanted = settings.lockstep()
    if wanted is False or not params or dist.get_world_size() == 1 or (wanted is None and is_uniform(engine.root)):
        return
    if obstacle := patch_failure or _obstacle(deepspeed, params):
        warn_once(f"lockstep is off, because {obstacle}. Every rank must run the same modules in the same order.")
        return
    channel = transfer.channel_of(params[0])
    if channel.link:
        engine.lockstep = gradients.GradientQueue(deepspeed.optimizer, channel, params[0].ds_id)
        channel.in_lockstep = True


def _obstacle(deepspeed: Any, params: Sequence[Tensor]) -> str:
    world = dist.get_world_size()
    sizes = {deepspeed.dp_world_size, *(shards.group_of(param).size() for param in params)}
    if sizes != {world} or deepspeed.sequence_parallel_size > 1 or deepspeed.has_moe_layers:
        return "the model uses tensor, pipeline, sequence or expert parallelism"
    if deepspeed.zero_hpz_partition_size() > 1 or deepspeed.zero_quantized_weights():
        return "ZeRO++ gathers from a second or quantized copy of the weights"
    if oddity := next(filter(None, map(shards.oddity, params)), ""):
        return f"the weights are {oddity}"
    if getattr(deepspeed, "zenflow", False) or getattr(deepspeed, "is_deepcompile_enabled", bool)():
        return "ZenFlow and DeepCompile schedule their own communication"
    return gradients.unknown_layout(deepspeed.optimizer)


def queue_of(params: Iterable[Tensor]) -> gradients.GradientQueue | None:
    """The lockstep state that governs these parameters, if any."""
    first = next(iter(params), None)
    engine = shards.engine_of(first) if first is not None else None
    return engine.lockstep if engine else None


def gather(params: Sequence[Tensor], stock: Callable[[], Any]) -> Any:
    """In place of a blocking gather of DeepSpeed's."""

    def served(missing: list[Tensor], values: list[Tensor]) -> None:
        for param, value in zip(missing, values, strict=True):
            shards.fill(param, value)

    return _in_step(params, "blocking", stock, served)


def fetch(params: Sequence[Tensor], stock: Callable[[], Any]) -> Any:
    """In place of the coordinator's fetch or prefetch. The coordinator still keeps its books."""

    def served(missing: list[Tensor], values: list[Tensor]) -> Any:
        with replaced(missing[0], "all_gather_coalesced", lambda *_, **__: _Arrived(missing, values)):
            return stock()

    return _in_step(params, "coalesced", stock, served)


def _in_step(params: Sequence[Tensor], method: str, stock: Callable[[], Any], served: Callable[..., Any]) -> Any:
    queue = queue_of(params)
    missing = [param for param in params if param.ds_status.name == "NOT_AVAILABLE"] if queue else []
    if not queue or not missing or queue.channel.is_agreed:
        return stock()
    engine = shards.engine_of(missing[0]).deepspeed()
    what = f"gathering {engine.param_names.get(missing[0], 'a parameter') if engine else 'a parameter'}"
    reply = reads.request(queue.channel, missing, what, method)
    if not reply.agreed:
        return served(missing, reads.fetch(missing, what, reply.values))
    with queue.channel.agreed():
        return stock()


class _Arrived:
    """Looks to the coordinator like the handle of a gather under way."""

    def __init__(self, params: list[Tensor], values: list[Tensor]) -> None:
        self._pending = list(zip(params, values, strict=True))
        for param in params:
            param.ds_status = type(param.ds_status).INFLIGHT

    def wait(self, **_: Any) -> None:
        while self._pending:
            shards.fill(*self._pending.pop())
