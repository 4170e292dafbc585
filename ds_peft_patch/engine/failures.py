"""A forward or backward that has failed, most often for lack of memory, leaves nothing to the next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ds_peft_patch.engine import gradients, hooks
from ds_peft_patch.engine.tracking import Engine, engine_behind, engine_of
from ds_peft_patch.errors import RankMismatchError, UnsupportedError
from ds_peft_patch.ranks import stacks
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.runner import backward
from ds_peft_patch.weights import streams, transfer
from ds_peft_patch.weights.finding import modules_under, sharded_in
from ds_peft_patch.weights.param import PIN
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer
    from torch import nn

_OUT_OF_STEP = (
    "{} failed at different points on different ranks, or on only some, and their collectives no longer match.\n"
    "Restart the job from a checkpoint."
)


@contextmanager
def in_forward(engine: Engine) -> Iterator[None]:
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    depth = len(FWD_MODULE_STACK)
    try:
        yield
    except BaseException:
        del FWD_MODULE_STACK[depth:]
        _stop_fetching(engine)
        raise


def fetch(call: Call[None], module: nn.Module) -> None:
    try:
        call()
    except BaseException:
        if engine := engine_of(module):
            _drop_transfers(engine)
            for weight in sharded_in(module):
                weight.users.discard(hooks.id_of(module))
        raise


@contextmanager
def in_backward(engine: Engine) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _give_up_backward(engine)
        raise


def begin_backward(call: Call[T], deepspeed: DeepSpeedEngine) -> T:
    """Autograd calls back only if it gets to the end. If not, `notice` finds the backward still open."""
    result = call()
    if (engine := engine_behind(deepspeed)) and stacks.in_backward():
        engine.backward_open = True
        backward.at_end(lambda: setattr(engine, "backward_open", False))
    return result


def notice(engine: Engine) -> None:
    if engine.backward_open and not stacks.in_backward():
        _give_up_backward(engine)


def zero_grad(call: Call[T], part: DeepSpeedEngine | Optimizer) -> T:
    if engine := engine_behind(part):
        notice(engine)
        engine.may_drop_gradients = engine.backward_failed
    return call()


def refuse_leftovers(engine: Engine) -> None:
    notice(engine)
    if engine.backward_failed:
        raise UnsupportedError(
            "an earlier backward failed halfway, and some of its gradients are in the engine's buffers.\n"
            "Call engine.zero_grad() on every rank, and go on with a new forward."
        )


def refuse_if_left_behind(engine: Engine) -> None:
    """For a forward that the others do not make. They may be waiting for this rank's part in the one that failed."""
    if engine.failed_at is not None and engine.failed_at == _channel(engine).counter.read():
        raise RankMismatchError(_OUT_OF_STEP.format("the last forward or backward"))


def start_afresh(engine: Engine) -> None:
    """At a forward after a failure on any rank. The ranks must agree on what is gathered, and on what to prefetch."""
    engine.failed_at = None
    engine.blocks.clear()
    engine.forget_trace()
    for weight in sharded_in(engine.root):
        if weight.has_copy and not weight.is_open and not weight.in_use:
            weight.param.partition()


def drop_failed_batch(engine: Engine) -> None:
    """Before the first forward after a failed backward: take DeepSpeed back to where it is after a step."""
    deepspeed = engine.deepspeed()
    if not engine.backward_failed or not engine.may_drop_gradients or not deepspeed:
        return
    channel = _channel(engine)
    if not channel.reduce("going on after an error in backward", "recover").in_order:
        raise RankMismatchError(_OUT_OF_STEP.format("backward"))
    engine.backward_failed = False
    with channel.agreed():
        gradients.discard_reduced(deepspeed.optimizer)
        if hasattr(engine.offload, "release_backward_leftovers"):  # not in 0.16
            engine.offload.release_backward_leftovers()
    for module in engine.root.modules():
        for counter in {"applied_pre_backward_ref_cnt", "ds_grads_remaining"} & vars(module).keys():
            vars(module)[counter] = 0


def _give_up_backward(engine: Engine) -> None:
    engine.backward_failed, engine.backward_open, engine.outside = True, False, {}
    engine.blocks.clear()
    _stop_fetching(engine)
    if engine.lockstep:
        engine.lockstep.clear()
    if deepspeed := engine.deepspeed():
        gradients.discard_unreduced(deepspeed.optimizer)
        # If this was the first backward since a step, there is nothing worth keeping.
        engine.may_drop_gradients = deepspeed.micro_steps % deepspeed.gradient_accumulation_steps() == 0


def _stop_fetching(engine: Engine) -> None:
    _drop_transfers(engine)
    for module in modules_under([engine.root]):
        if hasattr(module._parameters, "_in_forward"):  # Under this flag, a look at a weight would gather it.
            module._parameters._in_forward = False
    for weight in sharded_in(engine.root):
        for user in weight.users - {PIN}:
            weight.users.discard(user)


def _drop_transfers(engine: Engine) -> None:
    """Without waiting for them, as another rank may never join."""
    if weights := sharded_in(engine.root):
        engine.failed_at = _channel(engine).counter.read()
        engine.root.ds_inflight_param_registry.clear()
        streams.join(engine.stream)  # DeepSpeed does so only after it has called the weights available.
    for weight in weights:
        if weight.is_in_flight:
            weight.release()


def _channel(engine: Engine) -> Channel:
    return transfer.channel_of(sharded_in(engine.root)[0])
