"""A training step, from top to bottom. Each method of DeepSpeed's that takes part in it is wrapped here, once.

    forward     the ranks meet, and the model runs: block by block in `runner`, and between blocks by DeepSpeed's fetch
    backward    the same in reverse, while gradients are reduced
    step        the shards change, and no rank serves a read

The profiler shows each phase as `ds_peft_patch::` and its name. `lifecycle` has an engine's start, end and checkpoints.
"""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.activity import label
from ds_peft_patch.patches import CORE, LOCKSTEP, REQUIRES_GRAD
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.ranks.threads import Threads, in_backward
from ds_peft_patch.step import engineless, failures, freezing, gradients, hooks, lockstep, overhead
from ds_peft_patch.step.calls import Method, Route
from ds_peft_patch.step.engine import Engine, engine_behind
from ds_peft_patch.step.state import engine_of
from ds_peft_patch.upstream import (
    COORDINATOR,
    ENGINE,
    INIT,
    OFFLOAD,
    OPTIMIZER,
    ZERO,
    DeepSpeedEngine,
    Offload,
    Optimizer,
)
from ds_peft_patch.weights import State, first_weight, placeholders, transfer, write
from ds_peft_patch.weights.streams import make_current
from ds_peft_patch.weights.tensor import intercept, pointers
from ds_peft_patch.wrapping import Call, T, replaced

# Forward


@CORE.wraps(f"{ENGINE}.forward")
def _engine_forward(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """DeepSpeed takes every parameter and module of its model to be its own, and crashes on a later adapter."""
    if engine := engine_behind(deepspeed):
        engine.absorb_additions()
    with overhead.listing_modules_quickly(engine):
        return call()


@CORE.wraps(f"{ENGINE}._forward_prologue", optional=True)
@CORE.wraps(f"{ENGINE}._forward_epilogue", optional=True)
def _around_model(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """Newer releases do their work before and after a forward in hooks on the model."""
    with overhead.listing_modules_quickly(engine_behind(deepspeed)):
        return call()


def _forward(method: Method, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """A call of an engine's model, or of a model inside it. It may bypass `engine.forward`, or come from one rank."""
    engine = engine_of(model)
    if not engine or engine.running or not hooks.is_hooked(model):
        return method(model, *args, **kwargs)
    with ExitStack() as stack, label("forward"):
        stack.enter_context(replaced(engine, "running", True))
        if not (recomputes := in_backward()):  # A checkpointed layer runs again in autograd's own thread.
            stack.enter_context(Threads.current.running)
            _become_trainer(engine)
            failures.drop_failed_batch(engine)
        engine.absorb_additions()
        pointers.expire()
        together, all_train = (True, False) if recomputes else _meet_for_forward(engine, model)
        if not together:
            stack.enter_context(engineless.bypassing_engine(model))  # as in an uneven evaluation
            return method(model, *args, **kwargs)
        if all_train:
            engine.undo_cast()
        if not recomputes:
            stack.enter_context(failures.in_forward(engine))
            stack.enter_context(engine.runner.forward(all_train))
        stack.enter_context(hooks.gathering_on_access(model))
        return method(model, *args, **kwargs)


MODEL_CALLS = Route(_forward)


@CORE.wraps(f"{COORDINATOR}.fetch_sub_module")
def _fetch_module(call: Call[None], current_submodule: nn.Module) -> None:
    """DeepSpeed gathers for a module outside the blocks, in forward or in backward."""
    try:
        with placeholders():
            call()
    except BaseException:
        failures.after_failed_fetch(current_submodule)
        raise
    intercept.after_fetch()


@LOCKSTEP.wraps(f"{COORDINATOR}._PartitionedParameterCoordinator__all_gather_params_")
def _fetch_weights(call: Call[object], params: list[nn.Parameter]) -> object:
    """A fetch or a prefetch, while another rank may be running another module."""
    return lockstep.fetch(call, params)


@CORE.wraps(f"{INIT}._all_gather")
def _gather(call: Call[object], param_list: list[nn.Parameter], async_op: bool) -> object:
    """`param.all_gather()`: DeepSpeed's for a weight that a parent reads, or the user's."""
    with intercept.gathering(param_list):
        return call() if async_op else lockstep.gather_blocking(call, param_list)


@CORE.wraps(f"{COORDINATOR}.release_sub_module")
@CORE.wraps(f"{COORDINATOR}.release_and_reset_all")
@CORE.wraps(f"{ZERO}.stage3.count_used_parameters_in_backward", optional=True)
def _on_placeholders(call: Call[T]) -> T:
    """These touch every parameter many times in a step, and looking up the caller of each access would be slow."""
    with placeholders():
        result = call()
    intercept.after_fetch()
    return result


@LOCKSTEP.wraps(f"{ZERO}.partitioned_param_coordinator.assert_ints_same_as_other_ranks")
def _compare_traces(call: Call[None]) -> None:
    """DeepSpeed insists that all ranks have run the same modules."""
    if not any(channel.in_lockstep for channel in Peers.current.channels.values()):
        call()


# Backward


@CORE.wraps(f"{ENGINE}.backward")
def _backward(call: Call[T], deepspeed: DeepSpeedEngine, /, loss: Tensor) -> T:
    if not (engine := engine_behind(deepspeed)):
        return call()
    with label("backward"), Threads.current.running:
        _become_trainer(engine)
        engine.refuse_cast_weights()
        freezing.note_backward(deepspeed)
        failures.refuse_leftovers(engine)
        gradients.expect_outside(engine, deepspeed.optimizer)
        if engine.lockstep:  # The ranks meet at the end.
            loss = engine.lockstep.with_graph(loss, deepspeed)
        else:
            _meet_for_backward(engine)
        try:
            result = call(loss=loss)
        except BaseException:
            failures.after_failed_backward(engine)
            raise
        engine.end_uses()
    return result


@CORE.wraps(f"{ENGINE}._backward_prologue", optional=True)
def _begin_backward(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """From 0.18.3 a plain `loss.backward()` runs the engine too, and nothing tells it if that fails."""
    result = call()
    if engine := engine_behind(deepspeed):
        failures.expect_end_of_backward(engine)
    return result


@CORE.wraps(f"{OPTIMIZER}.reduce_ready_partitions_and_remove_grads")
def _reduce_gradient(call: Call[None], optimizer: Optimizer, /, param: nn.Parameter) -> None:
    """A weight's gradient is ready. In lockstep it waits, as another rank may have none."""
    queue = engine.lockstep if (engine := engine_behind(optimizer)) else None
    with placeholders():
        queue.add(param) if queue and not getattr(optimizer, "_coalesce_grad_reduction", False) else call()


@CORE.wraps(f"{OPTIMIZER}.independent_gradient_partition_epilogue")
def _finish_backward(call: Call[T], optimizer: Optimizer, /) -> T:
    """The gradients that are left are reduced, with those that DeepSpeed's hooks have not seen."""
    if not (engine := engine_behind(optimizer)):
        return call()
    with label("finish_backward"):
        gradients.reduce_outside(engine, optimizer)
        return engine.lockstep.finish(call) if engine.lockstep else call()


# Step


# Reflow and SuperOffload override it, and are imported only when an engine needs them.
@CORE.wraps(f"{OPTIMIZER}.step", subclasses="DeepSpeedEngine._configure_zero_optimizer")
def _step(call: Call[T], optimizer: Optimizer, /) -> T:
    if not (engine := engine_behind(optimizer)):
        return call()
    with label("step"):
        pointers.expire()
        gradients.refuse_stray(engine)
        engine.refuse_cast_weights()
        failures.refuse_leftovers(engine)
        with (
            freezing.in_step(optimizer),
            lockstep.in_step(engine),
            write.by_deepspeed(engine.trained(optimizer), "in the optimizer step"),
        ):
            return call()


@CORE.wraps(f"{OFFLOAD}.partition_all_parameters")
def _release_all(call: Call[None], offload: Offload, /) -> None:
    """It frees all that is gathered, and comes before every change of the shards."""
    if not (engine := engine_behind(offload)):
        return call()
    with label("release_all"):
        engine.runner.clear()
        engine.absorb_additions(must=True)
        with overhead.releasing_blocks(engine):
            return call()


@REQUIRES_GRAD.wraps(f"{OPTIMIZER}._prepare_sub_group")
def _before_update(call: Call[None], optimizer: Optimizer, /, sub_group_id: int) -> None:
    """The step is about to move every parameter of a group, also those that have been frozen."""
    call()
    freezing.save(optimizer, sub_group_id)


@REQUIRES_GRAD.wraps(f"{OPTIMIZER}._release_sub_group")
def _after_update(call: Call[None], optimizer: Optimizer, /, sub_group_id: int) -> None:
    """Put back what the step has done to a group's frozen parameters."""
    freezing.restore(optimizer, sub_group_id)
    call()


@CORE.wraps(f"{OPTIMIZER}._post_step")
def _after_step(call: Call[None], optimizer: Optimizer, /) -> None:
    """The persistent weights are gathered again."""
    with label("gather_persistent"):
        if engine := engine_behind(optimizer):
            overhead.gather_persistent(engine, optimizer)
        call()


@CORE.wraps(f"{ENGINE}.zero_grad")
@CORE.wraps(f"{OPTIMIZER}.zero_grad")
def _zero_grad(call: Call[T], part: DeepSpeedEngine | Optimizer, /) -> T:
    """DeepSpeed clears neither the buffers that a failed backward has filled, nor gradients from outside a module."""
    if not (engine := engine_behind(part)):
        return call()
    failures.give_up_failed_batch(engine)
    engine.outside = {}
    with placeholders():
        return call()


def _become_trainer(engine: Engine) -> None:
    threads = Threads.current
    if threads.trainer != threading.get_ident() and (weight := first_weight(engine.root)):
        make_current(weight.rank_device)
    threads.trainer = threading.get_ident()


def _meet_for_backward(engine: Engine) -> None:
    """Before DeepSpeed's collectives, in which a rank that never comes means a hang."""
    if weight := first_weight(engine.root):
        with label("meet"):
            transfer.channel_of(weight).reduce("starting backward", ("backward", weight.id))


def _meet_for_forward(engine: Engine, model: nn.Module) -> tuple[bool, bool]:
    """Whether the engine may gather for this forward, and whether all ranks may follow it by a backward.

    Without lockstep the first needs all ranks, with grad on or off. One that trains cannot do without them.
    """
    trains, failed = torch.is_grad_enabled() and engine.trains, engine.failed_at is not None
    if not (weight := first_weight(model)):
        return True, trains
    channel, what, flags = transfer.channel_of(weight), f"running {type(model).__name__}", 2 * failed + trains
    # A rank that keeps the model whole would skip gathers that the others make.
    key = "forward", weight.id, weight.state in (State.IN_USE, State.OPEN)
    with label("meet"):
        if engine.lockstep:
            reply = Reply(agreed=True, amounts=[flags])
        elif trains:
            reply = channel.reduce(what, key, amount=flags)
        else:
            reply = channel.together(what, key, [], amount=flags, patient=True)
    if not reply.agreed:
        failures.refuse_if_left_behind(engine)
    elif max(reply.amounts) > 1:
        failures.start_afresh(engine)
    if reply.agreed and len({amount % 2 for amount in reply.amounts}) > 1:
        lockstep.start_until_step(engine)
    return reply.agreed, all(amount % 2 for amount in reply.amounts)
