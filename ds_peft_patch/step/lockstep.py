"""An engine's training step when ranks may run different modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch import activity, settings
from ds_peft_patch.architectures import registry
from ds_peft_patch.errors import warn_once
from ds_peft_patch.patches import LOCKSTEP
from ds_peft_patch.ranks import setup
from ds_peft_patch.step import gradients
from ds_peft_patch.step.engine import Engine, engine_of_weight
from ds_peft_patch.upstream import DeepSpeedEngine
from ds_peft_patch.weights import Weight, gather, transfer, weight_of, weights_among, weights_in
from ds_peft_patch.wrapping import Call, replaced


def start_if_wanted(engine: Engine, deepspeed: DeepSpeedEngine) -> None:
    """Any script can make ranks diverge, whatever the model: by its number of forwards, or by what enters its loss."""
    if not (weights := weights_in(engine.root)) or dist.get_world_size() == 1:
        return
    channel = transfer.channel_of(weights[0])
    wanted = LOCKSTEP.on and not engine.has_foreign_step and settings.lockstep() is not False
    mine = {**setup.mine(), "lockstep (DS_PEFT_PATCH_LOCKSTEP)": "on" if wanted else "off"}
    setup.require_equal(channel.write("starting an engine", "setup", note=mine).notes)
    obstacle = _start(engine, deepspeed, weights) if wanted else ""
    if obstacle and (settings.lockstep() or not registry.is_uniform(engine.root)):
        warn_once(f"lockstep is off, because {obstacle}. Every rank must run the same modules in the same order.")


def start_until_step(engine: Engine) -> None:
    """Where all ranks have found that they may diverge, though the user has turned lockstep off."""
    if LOCKSTEP.on and (deepspeed := engine.deepspeed()):
        _start(engine, deepspeed, weights_in(engine.root))
        engine.lockstep_ends = engine.lockstep is not None


def _start(engine: Engine, deepspeed: DeepSpeedEngine, weights: list[Weight]) -> str:
    """Returns what stands in its way, or ""."""
    obstacle, channel = _obstacle(engine, deepspeed, weights), transfer.channel_of(weights[0])
    if not obstacle and channel.transport:
        engine.lockstep = channel
        channel.in_lockstep += 1
    return obstacle


def gather_blocking(call: Callable[[], object], params: Sequence[nn.Parameter]) -> object:
    """In place of a gather that DeepSpeed waits for at once."""

    def served(missing: list[Weight], values: list[Tensor]) -> None:
        for weight, value in zip(missing, values, strict=True):
            weight.fill(value)

    return _in_round(call, params, "blocking", served)


def fetch(call: Call[object], params: Iterable[nn.Parameter]) -> object:
    """In place of the coordinator's fetch or prefetch. The coordinator still keeps its books."""

    def served(missing: list[Weight], values: list[Tensor]) -> object:
        # The coordinator calls this method of the first one in its own order.
        first = next(param for param in params if weight_of(param) in missing)
        with replaced(first, "all_gather_coalesced", lambda *_, **__: _Arrived(missing, values)):
            return call()

    return _in_round(call, params, "coalesced", served)


@contextmanager
def in_step(engine: Engine) -> Iterator[None]:
    """Around the optimizer step. It begins with a round of its own, so its collectives need none."""
    if not engine.lockstep:
        yield
        return
    if (channel := engine.lockstep).has_served:
        channel.has_served = False
        activity.count("steps in which ranks diverged")
    with channel.agreed():
        yield
    if engine.lockstep_ends:
        engine.lockstep, engine.lockstep_ends, channel.in_lockstep = None, False, channel.in_lockstep - 1
        engine.forget_trace()


def _obstacle(engine: Engine, deepspeed: DeepSpeedEngine, weights: Sequence[Weight]) -> str:
    sizes = {deepspeed.dp_world_size, *(weight.group.size() for weight in weights)}
    if sizes != {dist.get_world_size()} or deepspeed.sequence_parallel_size > 1 or deepspeed.has_moe_layers:
        return "the model uses tensor, pipeline, sequence or expert parallelism"
    if deepspeed.zero_hpz_partition_size() > 1 or deepspeed.zero_quantized_weights():
        return "ZeRO++ gathers from a second or quantized copy of the weights"
    if odd := [weight.format.value for weight in weights if not weight.is_plain]:
        return f"the weights are {odd[0]}"
    return gradients.obstacle(deepspeed) if engine.trains else ""


def _in_round(
    call: Callable[[], object],
    params: Iterable[nn.Parameter],
    method: str,
    served: Callable[[list[Weight], list[Tensor]], object],
) -> object:
    engine = engine_of_weight(weight_of(next(iter(params), None)))
    if not engine or not engine.lockstep or (channel := engine.lockstep).is_agreed:
        return call()
    if not (missing := [weight for weight in weights_among(params) if weight.is_released]):
        return call()
    names = deepspeed.param_names if (deepspeed := engine.deepspeed()) else {}
    what = f"gathering {names.get(missing[0].param, 'a parameter')}"
    if any(weight.kept for weight in missing):  # as when the loss calls the head itself
        return served(missing, gather.fetch(missing, what))
    reply = gather.request(channel, missing, what, method, patient=True)
    if not reply.agreed:
        return served(missing, gather.fetch(missing, what, reply.values))
    with channel.agreed():
        return call()


class _Arrived:
    """Looks to the coordinator like the handle of a gather under way."""

    def __init__(self, weights: list[Weight], values: list[Tensor]) -> None:
        self._pending = list(zip(weights, values, strict=True))
        for weight in weights:
            weight.mark_in_flight()

    def wait(self, **_: object) -> None:
        while self._pending:
            weight, value = self._pending.pop()
            weight.fill(value)
