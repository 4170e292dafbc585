"""An engine's training step when ranks may run different modules. `gradients` holds the reductions' own logic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch import settings
from ds_peft_patch.architectures.uniformity import is_uniform
from ds_peft_patch.engine import gradients
from ds_peft_patch.engine.tracking import engine_behind, engine_of_weight
from ds_peft_patch.errors import warn_once
from ds_peft_patch.ranks import groups
from ds_peft_patch.weights import gather, transfer
from ds_peft_patch.weights.finding import sharded, sharded_among, sharded_in
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    from ds_peft_patch.engine.tracking import EnginePart


def start_if_needed(call: Call[None], deepspeed: DeepSpeedEngine) -> None:
    call()
    if not (engine := engine_behind(deepspeed)) or engine.has_foreign_step:
        return
    weights, wanted = sharded_in(engine.root), settings.lockstep()
    if wanted is False or not weights or dist.get_world_size() == 1 or (wanted is None and is_uniform(engine.root)):
        return
    if obstacle := _obstacle(deepspeed, weights):
        warn_once(f"lockstep is off, because {obstacle}. Every rank must run the same modules in the same order.")
        return
    channel = transfer.channel_of(weights[0])
    if channel.transport:
        engine.lockstep = gradients.GradientQueue(deepspeed.optimizer, weights[0])
        channel.in_lockstep = True


def gather_blocking(call: Call[object], params: Sequence[nn.Parameter], async_op: bool) -> object:
    """In place of a gather that DeepSpeed waits for at once."""

    def served(missing: list[ShardedParam], values: list[Tensor]) -> None:
        for weight, value in zip(missing, values, strict=True):
            weight.fill(value)

    return call() if async_op else _in_step(call, params, "blocking", served)


def fetch(call: Call[object], params: Iterable[nn.Parameter]) -> object:
    """In place of the coordinator's fetch or prefetch. The coordinator still keeps its books."""

    def served(missing: list[ShardedParam], values: list[Tensor]) -> object:
        # The coordinator calls this method of the first one in its own order.
        first = next(param for param in params if sharded(param) in missing)
        with replaced(first, "all_gather_coalesced", lambda *_, **__: _Arrived(missing, values)):
            return call()

    return _in_step(call, params, "coalesced", served)


def compare_traces(call: Call[None]) -> None:
    if not groups.any_in_lockstep():
        call()


def reduce(call: Call[None], optimizer: DeepSpeedZeroOptimizer_Stage3, param: nn.Parameter) -> None:
    if (queue := _queue(optimizer)) and not getattr(optimizer, "_coalesce_grad_reduction", False):
        queue.add(param)
    else:
        call()


def finish_backward(call: Call[T], optimizer: DeepSpeedZeroOptimizer_Stage3) -> T:
    return queue.finish(call) if (queue := _queue(optimizer)) else call()


def step(call: Call[T], optimizer: DeepSpeedZeroOptimizer_Stage3) -> T:
    return queue.step(call) if (queue := _queue(optimizer)) else call()


def backward(call: Call[T], deepspeed: DeepSpeedEngine, loss: Tensor) -> T:
    return call(loss=queue.with_graph(loss, deepspeed)) if (queue := _queue(deepspeed)) else call()


def _queue(part: EnginePart) -> gradients.GradientQueue | None:
    return engine.lockstep if (engine := engine_behind(part)) else None


def _obstacle(deepspeed: DeepSpeedEngine, weights: Sequence[ShardedParam]) -> str:
    sizes = {deepspeed.dp_world_size, *(weight.group.size() for weight in weights)}
    if sizes != {dist.get_world_size()} or deepspeed.sequence_parallel_size > 1 or deepspeed.has_moe_layers:
        return "the model uses tensor, pipeline, sequence or expert parallelism"
    if deepspeed.zero_hpz_partition_size() > 1 or deepspeed.zero_quantized_weights():
        return "ZeRO++ gathers from a second or quantized copy of the weights"
    if odd := [weight.format.value for weight in weights if not weight.is_plain]:
        return f"the weights are {odd[0]}"
    if getattr(deepspeed, "zenflow", False) or getattr(deepspeed, "is_deepcompile_enabled", bool)():
        return "ZenFlow and DeepCompile schedule their own communication"
    return gradients.unknown_layout(deepspeed.optimizer)


def _in_step(
    call: Call[object],
    params: Iterable[nn.Parameter],
    method: str,
    served: Callable[[list[ShardedParam], list[Tensor]], object],
) -> object:
    engine = engine_of_weight(sharded(next(iter(params), None)))
    if not engine or not engine.lockstep or (channel := engine.lockstep.channel).is_agreed:
        return call()
    if not (missing := [weight for weight in sharded_among(params) if weight.is_released]):
        return call()
    names = deepspeed.param_names if (deepspeed := engine.deepspeed()) else {}
    what = f"gathering {names.get(missing[0].param, 'a parameter')}"
    reply = gather.request(channel, missing, what, method, patient=True)
    if not reply.agreed:
        return served(missing, gather.fetch(missing, what, reply.values))
    with channel.agreed():
        return call()


class _Arrived:
    """Looks to the coordinator like the handle of a gather under way."""

    def __init__(self, weights: list[ShardedParam], values: list[Tensor]) -> None:
        self._pending = list(zip(weights, values, strict=True))
        for weight in weights:
            weight.mark_in_flight()

    def wait(self, **_: object) -> None:
        while self._pending:
            weight, value = self._pending.pop()
            weight.fill(value)
