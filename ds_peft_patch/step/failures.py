"""A forward or backward that has failed, most often for lack of memory, leaves nothing to the next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ds_peft_patch.errors import RankMismatchError, UnsupportedError
from ds_peft_patch.patches import ENGINE_TRACKING
from ds_peft_patch.ranks import threads
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.step import hooks, reduction, saved
from ds_peft_patch.step.engine import Engine
from ds_peft_patch.step.state import engine_of
from ds_peft_patch.weights import PIN, State, modules_under, streams, transfer, weights_in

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


def after_failed_fetch(module: nn.Module) -> None:
    """A fetch that runs out of memory leaves its weights in flight for good."""
    if ENGINE_TRACKING.on and (engine := engine_of(module)):
        _drop_transfers(engine)
        for weight in weights_in(module):
            weight.users.discard(hooks.id_of(module))


def expect_end_of_backward(engine: Engine) -> None:
    """Autograd calls back only if it gets to the end. If not, `_notice` finds the backward still open."""
    if threads.in_backward():
        engine.backward_open = True
        saved.at_end(lambda: setattr(engine, "backward_open", False))


def give_up_failed_batch(engine: Engine) -> None:
    _notice(engine)
    engine.may_drop_gradients = engine.backward_failed


def refuse_leftovers(engine: Engine) -> None:
    _notice(engine)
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
    engine.runner.clear()
    engine.forget_trace()
    for weight in weights_in(engine.root):
        if weight.state is State.IDLE:
            weight.param.partition()


def drop_failed_batch(engine: Engine) -> None:
    """Before the first training forward after a failed backward: take DeepSpeed back to where it is after a step."""
    _notice(engine)
    deepspeed = engine.deepspeed()
    if not (engine.backward_failed and engine.may_drop_gradients and deepspeed and torch.is_grad_enabled()):
        return
    channel = _channel(engine)
    if not channel.reduce("going on after an error in backward", "recover").in_order:
        raise RankMismatchError(_OUT_OF_STEP.format("backward"))
    engine.backward_failed = False
    with channel.agreed():
        if engine.gradients:
            engine.gradients.accumulation.spend()
        reduction.discard_reduced(deepspeed.optimizer)
        if hasattr(engine.offload, "release_backward_leftovers"):  # not in 0.16
            engine.offload.release_backward_leftovers()
    for module in engine.root.modules():
        for counter in {"applied_pre_backward_ref_cnt", "ds_grads_remaining"} & vars(module).keys():
            vars(module)[counter] = 0


def _notice(engine: Engine) -> None:
    if engine.backward_open and not threads.in_backward():
        after_failed_backward(engine)


def after_failed_backward(engine: Engine) -> None:
    if not ENGINE_TRACKING.on:
        return
    engine.backward_failed, engine.backward_open = True, False
    engine.runner.clear()
    _stop_fetching(engine)
    if engine.gradients:
        engine.gradients.abandon()
    if deepspeed := engine.deepspeed():
        reduction.discard_unreduced(deepspeed.optimizer)
        # If this was the first backward since a step, there is nothing worth keeping.
        engine.may_drop_gradients = deepspeed.micro_steps % deepspeed.gradient_accumulation_steps() == 0


def _stop_fetching(engine: Engine) -> None:
    _drop_transfers(engine)
    for module in modules_under([engine.root]):
        if hasattr(module._parameters, "_in_forward"):  # Under this flag, a look at a weight would gather it.
            module._parameters._in_forward = False
    for weight in weights_in(engine.root):
        weight.drop_true_shape()
        for user in weight.users - {PIN}:
            weight.users.discard(user)


def _drop_transfers(engine: Engine) -> None:
    """Without waiting for them, as another rank may never join."""
    if weights := weights_in(engine.root):
        engine.failed_at = _channel(engine).counter.read()
        engine.root.ds_inflight_param_registry.clear()
        streams.join(engine.stream)  # DeepSpeed does so only after it has called the weights available.
    for weight in weights:
        if weight.state is State.IN_FLIGHT:
            weight.release()


def _channel(engine: Engine) -> Channel:
    return transfer.channel_of(weights_in(engine.root)[0])
