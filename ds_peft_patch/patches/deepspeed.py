"""Patches of DeepSpeed. They wait for the whole package, whose modules import each other in a circle."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from ds_peft_patch import ranks, versions, zero
from ds_peft_patch.architectures import registry
from ds_peft_patch.patches.common import Original
from ds_peft_patch.patching import installer, ledger, patch, wrapped

_INIT = "runtime.zero.partition_parameters.Init"
_GATHERED = "runtime.zero.partition_parameters.GatheredParameters"
_OFFLOAD = "runtime.zero.parameter_offload.DeepSpeedZeRoOffload"
_OPTIMIZER = "runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3"
_COORDINATOR = "runtime.zero.partitioned_param_coordinator"


def _engine(owner: Any) -> Any:
    """Our record of the engine that `owner` belongs to: DeepSpeed's engine, optimizer or hook manager."""
    owner = vars(owner).get("optimizer") if hasattr(type(owner), "save_checkpoint") else owner
    return getattr(getattr(owner, "parameter_offload", owner), "_zero_patch", None)


def _queue(owner: Any) -> Any:
    return getattr(_engine(owner), "lockstep", None)


@patch("single_rank", "deepspeed", "comm.comm.mpi_discovery")
def run_without_launcher(original: Original, *args: Any, **kwargs: Any) -> None:
    """With no launcher, DeepSpeed falls back to MPI and dies on the import of mpi4py."""
    if not zero.launch.become_single_rank():
        original(*args, **kwargs)


@patch("gather_context", "deepspeed", f"{_GATHERED}.__enter__")
def enter_gather(original: Original, context: Any) -> Any:
    return zero.contexts.enter(context, original)


@patch("gather_context", "deepspeed", f"{_GATHERED}.__exit__")
def leave_gather(original: Original, context: Any, *error: Any) -> Any:
    return zero.contexts.leave(context, original, *error)


@patch("gather_wait", "deepspeed", f"{_INIT}._allgather_params_coalesced", needs=("param_list",))
def wait_for_every_transfer(original: Original, init: Any, param_list: Any, *args: Any, **kwargs: Any) -> None:
    zero.contexts.gather_completely(original, init, param_list, *args, **kwargs)


def _add_bias_outside(original: Original, inputs: Any, weight: Any, bias: Any = None) -> Any:
    if bias is None:
        return original(inputs, weight)
    if weight.requires_grad or not bias.requires_grad:
        return original(inputs, weight, bias)
    output = original(inputs, weight)
    return output + bias.to(output.dtype)


@installer("linear_bias", "deepspeed")
def train_bias_of_frozen_weight(deepspeed: Any) -> Iterator[None]:
    """0.16's own linear function crashes in backward on a trained bias beside a frozen weight."""
    function = deepspeed.runtime.zero.linear.LinearFunctionForZeroStage3
    with nullcontext() if "setup_context" in vars(function) else wrapped(function, "apply", _add_bias_outside):
        yield


@patch("load_state_dict", "deepspeed", "DeepSpeedEngine.load_module_state_dict")
def resume_as_usual(original: Original, *args: Any, **kwargs: Any) -> Any:
    with zero.loading.resuming():
        return original(*args, **kwargs)


@patch("serve_peers", "deepspeed", f"{_INIT}._zero_init_param", needs=("param",))
def open_channel(original: Original, init: Any, param: Any) -> None:
    with ranks.channels.changing_shards():
        original(init, param)
        zero.engines.notice_partition(param)


def _while_shards_change(original: Original, *args: Any, **kwargs: Any) -> Any:
    with ranks.channels.changing_shards():
        result = original(*args, **kwargs)
        zero.transfer.note_write()
        return result


for _target in (f"{_OPTIMIZER}.step", f"{_OPTIMIZER}.__init__", "DeepSpeedEngine.load_checkpoint"):
    patch("serve_peers", "deepspeed", _target)(_while_shards_change)


@patch("engineless_forward", "deepspeed", f"{_INIT}._post_init_method", needs=("module",))
def adopt_new_module(original: Original, init: Any, module: Any) -> None:
    original(init, module)
    zero.runner.adopt_if_partitioned(module)


@patch("engineless_forward", "deepspeed", f"{_INIT}.__init__")
def adopt_converted_module(original: Original, init: Any, *args: Any, **kwargs: Any) -> None:
    original(init, *args, **kwargs)
    if init.module is not None:
        zero.engines.adopt_tree(init.module)


@installer("engineless_forward", "deepspeed")
def allow_adoption(_: Any) -> Iterator[None]:
    zero.runner.enabled = True
    yield
    zero.runner.enabled = False
    zero.runner.dismiss_all()


@installer("engine_tracking", "deepspeed")
def follow_modules(deepspeed: Any) -> Iterator[None]:
    """Notice modules built around partitioned weights, additions to an engine's model, and what exists already."""
    versions.warn_if_untested()
    registry.load_entry_points()
    hooks = sys.modules["torch.nn.modules.module"]
    with ExitStack() as stack:
        for register in (
            hooks.register_module_parameter_registration_hook,
            hooks.register_module_module_registration_hook,
        ):
            stack.callback(register(lambda parent, _, member: zero.engines.notice_addition(parent, member)).remove)
        stack.callback(zero.entries.unwatch_all)
        if deepspeed.zero.Init.param_id:
            for engine in zero.engines.discover():
                zero.entries.watch(engine)
        yield


@patch("engine_tracking", "deepspeed", f"{_OFFLOAD}.setup_zero_stage3_hooks")
def take_over(original: Original, offload: Any) -> None:
    zero.entries.watch(zero.engines.Engine(offload))
    original(offload)


@patch("engine_tracking", "deepspeed", f"{_OFFLOAD}.destroy")
def hand_back(original: Original, offload: Any) -> None:
    original(offload)
    if engine := _engine(offload):
        engine.end()


@patch("engine_tracking", "deepspeed", "DeepSpeedEngine.__init__", needs=("model",))
def start_engine(original: Original, deepspeed: Any, args: Any, model: Any, *rest: Any, **kwargs: Any) -> None:
    with zero.engines.making_way(model):
        original(deepspeed, args, model, *rest, **kwargs)
    if engine := _engine(deepspeed):
        engine.deepspeed = weakref.ref(deepspeed)
        state, reason = ledger.status_of("lockstep")
        if state != "skipped":
            zero.lockstep.start_if_needed(engine, deepspeed, reason if state == "failed" else "")


def _absorb_additions(original: Original, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed takes every parameter and module of its model to be its own, and crashes on a later adapter."""
    if engine := _engine(owner):
        engine.absorb_additions()
    return original(owner, *args, **kwargs)


for _target in ("DeepSpeedEngine.forward", f"{_OFFLOAD}.partition_all_parameters"):
    patch("engine_tracking", "deepspeed", _target)(_absorb_additions)


def _train_unless_cast(original: Original, owner: Any, *args: Any, **kwargs: Any) -> Any:
    zero.casts.refuse_training(_engine(owner))
    return original(owner, *args, **kwargs)


for _target in ("DeepSpeedEngine.backward", f"{_OPTIMIZER}.step"):
    patch("dtype_cast", "deepspeed", _target)(_train_unless_cast)


@patch("lockstep", "deepspeed", f"{_INIT}._all_gather", needs=("param_list", "async_op"))
def gather_in_step(original: Original, init: Any, param_list: Any, async_op: bool = False, **kwargs: Any) -> Any:
    def stock() -> Any:
        return original(init, param_list, async_op=async_op, **kwargs)

    return stock() if async_op else zero.lockstep.gather(param_list, stock)


_FETCH = f"{_COORDINATOR}.PartitionedParameterCoordinator._PartitionedParameterCoordinator__all_gather_params_"


@patch("lockstep", "deepspeed", _FETCH, needs=("params",))
def fetch_in_step(original: Original, coordinator: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
    return zero.lockstep.fetch(params, lambda: original(coordinator, params, *args, **kwargs))


@patch("lockstep", "deepspeed", f"{_COORDINATOR}.assert_ints_same_as_other_ranks")
def let_traces_differ(original: Original, *args: Any, **kwargs: Any) -> None:
    if not ranks.channels.any_in_lockstep():
        original(*args, **kwargs)


@patch("lockstep", "deepspeed", f"{_OPTIMIZER}.reduce_ready_partitions_and_remove_grads", needs=("param",))
def queue_gradient(original: Original, optimizer: Any, param: Any) -> None:
    queue = _queue(optimizer)
    if queue and not getattr(optimizer, "_coalesce_grad_reduction", False):
        queue.add(param)
    else:
        original(optimizer, param)


@patch("lockstep", "deepspeed", f"{_OPTIMIZER}.independent_gradient_partition_epilogue")
def finish_backward(original: Original, optimizer: Any) -> Any:
    queue = _queue(optimizer)
    return queue.finish(lambda: original(optimizer)) if queue else original(optimizer)


@patch("lockstep", "deepspeed", f"{_OPTIMIZER}.step")
def step_together(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    queue = _queue(optimizer)
    return queue.step(lambda: original(optimizer, *args, **kwargs)) if queue else original(optimizer, *args, **kwargs)


@patch("lockstep", "deepspeed", "DeepSpeedEngine.backward")
def backward_without_graph(original: Original, deepspeed: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    queue = _queue(deepspeed)
    return original(deepspeed, queue.with_graph(loss, deepspeed) if queue else loss, *args, **kwargs)
