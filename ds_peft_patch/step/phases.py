"""A training step, from top to bottom. Each method of DeepSpeed's that takes part in it is wrapped here, once.

    forward     the ranks meet, and the model runs: block by block in `runner`, and between blocks by DeepSpeed's fetch
    backward    the same in reverse, while gradients are reduced
    step        the shards change, and no rank serves a read

The profiler shows each phase as `ds_peft_patch::` and its name. `lifecycle` has an engine's start and end,
and `accessors` the calls by which a script reads, sets or drops gradients.
"""

from __future__ import annotations

import itertools
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.activity import label
from ds_peft_patch.patches import BLOCK_FETCH, CORE, GRADIENTS, LOCKSTEP
from ds_peft_patch.ranks import signals
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.ranks.threads import Threads, in_backward, is_background_thread
from ds_peft_patch.step import (
    advice,
    engineless,
    failures,
    freezing,
    gradients,
    holdings,
    hooks,
    lockstep,
    overhead,
    saved,
)
from ds_peft_patch.step.calls import Method, Route
from ds_peft_patch.step.engine import Engine, engine_behind, engines_in_order
from ds_peft_patch.step.renewal import Renewal
from ds_peft_patch.step.state import Models, engine_of
from ds_peft_patch.step.updates import updates_of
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
    return call()


@CORE.wraps(f"{ENGINE}._forward_prologue", optional=True)
@CORE.wraps(f"{ENGINE}._forward_epilogue", optional=True)
def _around_model(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """In newer releases, DeepSpeed's work before and after a forward has methods of its own."""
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
            if engine.lockstep and not engine.runner.expects_backward:
                engine.lockstep.has_served = False  # A save on one rank between steps does not count as diverging.
        if not recomputes:
            stack.enter_context(failures.in_forward(engine))
            stack.enter_context(engine.runner.forward(all_train))
        stack.enter_context(hooks.gathering_on_access(model, engine.runner.accessed))
        return method(model, *args, **kwargs)


MODEL_CALLS = Route(_forward)


@CORE.wraps(f"{COORDINATOR}.fetch_sub_module")
def _fetch_module(call: Call[None], current_submodule: nn.Module) -> None:
    """DeepSpeed gathers for a module outside the blocks, in forward or in backward."""
    try:
        with placeholders():
            hooks.fill_hollow(current_submodule)
            call()
    except BaseException:
        failures.after_failed_fetch(current_submodule)
        raise
    intercept.after_fetch()


@CORE.wraps(f"{ZERO}.partitioned_param_coordinator.iter_params")
def _partitioned_params(call: Call[Iterable[nn.Parameter]]) -> list[nn.Parameter]:
    """What DeepSpeed gathers for a module. A parameter that a forward has just made is whole until the next step."""
    return [param for param in call() if "ds_id" in param.__dict__]


@LOCKSTEP.wraps(f"{COORDINATOR}._PartitionedParameterCoordinator__all_gather_params_")
def _fetch_weights(call: Call[object], params: list[nn.Parameter]) -> object:
    """A fetch or a prefetch, while another rank may be running another module."""
    return lockstep.fetch(call, params)


@CORE.wraps(f"{INIT}._all_gather")
def _gather(call: Call[object], param_list: list[nn.Parameter], async_op: bool) -> object:
    """`param.all_gather()`: DeepSpeed's for a weight that a parent reads, or the user's."""
    with intercept.gathering(param_list):
        # In a compiled model, Dynamo would trace it and lose the assignment to a released weight's `.data`.
        untraced = torch.compiler.disable(call)
        return untraced() if async_op else lockstep.gather_blocking(untraced, param_list)


@CORE.wraps(f"{COORDINATOR}.release_sub_module")
@CORE.wraps(f"{COORDINATOR}.release_and_reset_all")
@CORE.wraps(f"{OPTIMIZER}.reduce_ready_partitions_and_remove_grads")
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
        failures.refuse_leftovers(engine)
        if engine.trains:
            freezing.note_backward(engine, deepspeed)
        if engine.lockstep and engine.gradients:  # The ranks meet at the end.
            loss = engine.gradients.with_graph(loss, deepspeed)
        else:
            _meet_for_backward(engine)
        try:
            with replaced(Models.current, "driver", deepspeed.optimizer):
                result = call(loss=loss)
        except BaseException:
            failures.after_failed_backward(engine)
            raise
        engine.end_uses()
        if GRADIENTS.on and not engine.gradients:
            engine.unanswered = gradients.obstacle(deepspeed)
        if _is_called_by_accelerate():
            engine.end_batch()
    return result


@CORE.wraps("torch:autograd._engine_run_backward")
def _run_autograd(call: Call[T]) -> T:
    """Every backward and `torch.autograd.grad`. It may run through any engine's model, and tell none of them."""
    models = Models.current
    if not models.engines or is_background_thread():
        return call()
    outermost, creates_graph = not in_backward(), call.args[3:4] == (True,)
    with ExitStack() as stack:
        stack.enter_context(replaced(models, "differentiating", call.kwargs.get("accumulate_grad") is False))
        for engine in engines_in_order() if outermost else ():
            stack.enter_context(engine.runner.backward(may_diverge=engine.lockstep is not None))
        if creates_graph:
            stack.enter_context(saved.for_second_order())
        result = call()
    for engine in engines_in_order() if outermost else ():
        if engine.gradients and engine.gradients.is_open and not engine.running and not engine.drives:
            engine.gradients.finish(optional=True)
            engine.end_uses()
    return result


@CORE.wraps(f"{ENGINE}._backward_prologue", optional=True)
def _begin_backward(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T | None:
    """From 0.18.3 a plain `loss.backward()` runs the engine too, and nothing tells it if that fails."""
    if not (engine := engine_behind(deepspeed)):
        return call()
    if engine.gradients and Models.current.differentiating:
        return None
    if engine.gradients and Models.current.driver and not engine.drives:
        deepspeed._manual_backward_expected = True  # It would insist on a loss with its own scale.
    result = call()  # Before 0.18.3, this is the loss.
    failures.expect_end_of_backward(engine)
    return result


@GRADIENTS.wraps(f"{ENGINE}._backward_prologue_per_tensor", optional=True)
def _divide_by_batches(call: Call[Tensor], deepspeed: DeepSpeedEngine, /, grad: Tensor) -> Tensor:
    """A plain backward is one batch of an accumulation, but `torch.autograd.grad` is not."""
    return grad if Models.current.differentiating and engine_behind(deepspeed) else call()


@GRADIENTS.wraps(f"{OFFLOAD}.pre_sub_module_backward_function")
def _before_module_backward(call: Call[None], sub_module: nn.Module) -> None:
    """DeepSpeed gathers and frees a module's weights in only one backward for each forward."""
    hooks.allow_another_backward(sub_module)
    # On a GPU, a graph that is made in autograd's own thread may later run in another order on each rank.
    if Models.current.second_order and (engine := engine_of(sub_module)) and not engine.lockstep:
        lockstep.start_until_step(engine)
    call()


@CORE.wraps(f"{OPTIMIZER}.independent_gradient_partition_epilogue")
def _finish_backward(call: Call[T], optimizer: Optimizer, /) -> T:
    """The gradients that are left are reduced. Another engine's backward need not have reached it on every rank."""
    if not (engine := engine_behind(optimizer)) or not engine.gradients:
        return call()
    with label("finish_backward"):
        engine.gradients.finish(optional=Models.current.driver is not None and not engine.drives)
        with engine.gradients.channel.agreed(), placeholders():
            return call()


# Step


@GRADIENTS.wraps(f"{ENGINE}.step")
def _end_batch(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """Loops call `zero_grad` after it, and count on an accumulation's outliving that."""
    if engine := engine_behind(deepspeed):
        engine.end_batch()
    return call()


# Reflow and SuperOffload override it, and are imported only when an engine needs them.
@CORE.wraps(f"{OPTIMIZER}.step", subclasses="DeepSpeedEngine._configure_zero_optimizer")
def _step(call: Call[T], optimizer: Optimizer, /) -> T:
    if not (engine := engine_behind(optimizer)):
        return call()
    with label("step"):
        pointers.expire()
        engine.refuse_cast_weights()
        failures.refuse_leftovers(engine)
        if engine.gradients:
            engine.gradients.before_step()
        renewal = Renewal(engine.runner.plan, weights := freezing.stepped(engine, optimizer))
        with signals.deferred(), lockstep.in_step(engine), replaced(engine, "renewal", renewal):
            with write.by_deepspeed(weights, "in the optimizer step", renewal.digest) as alike:
                if freezing.before_step(engine, optimizer) or not alike:
                    renewal.give_up()
                if engine.gradients:
                    engine.gradients.reducer.hand_over()
                    engine.gradients.accumulation.spend()
                result = call()
            renewal.finish()
    engine.runner.expects_backward = False
    advice.after_step(engine)
    return result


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


@CORE.wraps(f"{OPTIMIZER}._optimizer_step")
def _update(call: Call[None], optimizer: Optimizer, /, sub_group_id: int) -> None:
    """The user's optimizer is given one flat tensor for many weights, also for those that have no gradient."""
    updates_of(optimizer).update(call, sub_group_id)


@CORE.wraps(f"{OPTIMIZER}._can_copy_back_from_cpu_adam", optional=True)
def _may_fuse_update(call: Call[bool], optimizer: Optimizer, /, sub_group_id: int) -> bool:
    """The fused update does not go through `_optimizer_step`."""
    return updates_of(optimizer).is_plain(sub_group_id) and call()


@BLOCK_FETCH.wraps(f"{OPTIMIZER}._unflatten_partitioned_parameters")
def _point_at_buffer(call: Call[None], optimizer: Optimizer, /, sub_group_id: int) -> None:
    """After each update DeepSpeed points the shards at their places in its flat buffer, where they are already."""
    if not overhead.shards_are_in_place(optimizer, sub_group_id):
        call()


@CORE.wraps(f"{OPTIMIZER}._post_step")
def _after_step(call: Call[None], optimizer: Optimizer, /) -> None:
    """What stays whole between steps gets its new values."""
    with label("renew"):
        if (engine := engine_behind(optimizer)) and engine.renewal:
            engine.renewal.run()
        call()


def _is_called_by_accelerate() -> bool:
    """Its `backward` stands for the step too, though newer releases skip that in the middle of an accumulation."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_globals.get("__name__") == "accelerate.utils.deepspeed" for frame, _ in frames)


def _become_trainer(engine: Engine) -> None:
    threads = Threads.current
    if threads.trainer != threading.get_ident() and (weight := first_weight(engine.root)):
        make_current(weight.rank_device)
    threads.trainer = threading.get_ident()
    if engine.trains:
        holdings.report_once()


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
    # Ranks with grad off may be keeping the others company, or evaluating alone before they make the same forward.
    if reply.agreed and len({amount % 2 for amount in reply.amounts}) > 1:
        lockstep.start_until_step(engine)
    return reply.agreed, all(amount % 2 for amount in reply.amounts)
