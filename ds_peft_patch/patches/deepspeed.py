"""Patches of DeepSpeed. They wait for the whole package, whose modules import each other in a circle."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

from ds_peft_patch import engine, tensors, weights
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    import torch
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.config import DeepSpeedConfig
    from deepspeed.runtime.zero import GatheredParameters, Init
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer
    from torch import Tensor, nn

    from ds_peft_patch.engine.tracking import EnginePart

_ENGINE = "deepspeed:DeepSpeedEngine"
_INIT = "deepspeed:runtime.zero.partition_parameters.Init"
_INIT_BASE = "deepspeed:runtime.zero.partition_parameters.InsertPostInitMethodToModuleSubClasses"
_GATHERED = "deepspeed:runtime.zero.partition_parameters.GatheredParameters"
_OFFLOAD = "deepspeed:runtime.zero.parameter_offload.DeepSpeedZeRoOffload"
_OPTIMIZER = "deepspeed:runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3"
# Reflow and SuperOffload override its step, and are imported only when an engine needs them.
_NEW_OPTIMIZER = "runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3.__init__"
_COORDINATOR = "deepspeed:runtime.zero.partitioned_param_coordinator"
_FETCH = f"{_COORDINATOR}.PartitionedParameterCoordinator._PartitionedParameterCoordinator__all_gather_params_"


@names.SINGLE_RANK.wraps("deepspeed:comm.comm.mpi_discovery")
def run_without_launcher(call: Call[None]) -> None:
    """With no launcher, DeepSpeed falls back to MPI and dies on the import of mpi4py."""
    engine.launch.instead_of_mpi(call)


@names.GATHER_CONTEXT.wraps(f"{_GATHERED}.__enter__")
def enter_gather(call: Call[None], context: GatheredParameters, /) -> None:
    """It cannot be nested."""
    weights.contexts.enter(call, context)


@names.GATHER_CONTEXT.wraps(f"{_GATHERED}.__exit__")
def leave_gather(call: Call[None], context: GatheredParameters, /) -> None:
    """Its write misses the optimizer's master, so the next step undoes it."""
    weights.contexts.leave(call, context)


@names.GATHER_WAIT.wraps(f"{_INIT}._allgather_params_coalesced")
def wait_for_every_transfer(call: Call[None], param_list: list[nn.Parameter]) -> None:
    """Older releases return before all have arrived."""
    engine.compat.gather_completely(call, param_list)


@names.LINEAR_BIAS.installs("deepspeed")
def train_bias_of_frozen_weight(_: ModuleType) -> AbstractContextManager[None]:
    """0.16 crashes on it in backward."""
    return engine.compat.training_biases()


@names.WRAPPER_HOOKS.installs("deepspeed")
def give_wrappers_their_own_hooks(_: ModuleType) -> AbstractContextManager[None]:
    """0.17 and 0.18 crash on PEFT's `modules_to_save`, for lack of `ds_grads_remaining`."""
    return engine.compat.own_marks()


@names.TENSOR_VALUES.wraps("deepspeed:runtime.zero.partition_parameters.get_new_tensor_fn_for_dtype")
def build_tensor_from_values(call: Call[Callable[..., Tensor]]) -> Callable[..., Tensor]:
    """Inside zero.Init, `torch.Tensor([0.5])` crashes, and `torch.Tensor([2])` is two values of garbage."""
    return engine.compat.taking_values(call)


@names.INIT_DTYPE.wraps(f"{_INIT_BASE}._set_dtype")
def build_in_given_dtype(call: Call[None], init: Init, /, dtype: torch.dtype | None) -> None:
    """On an accelerator without fp16, 0.16 builds in bf16 whatever `dtype` it is given."""
    engine.compat.keep_dtype(call, init, dtype)


@names.SERVE_PEERS.wraps(f"{_INIT}._zero_init_param")
def open_channel(call: Call[None], param: nn.Parameter) -> None:
    """Later, a rank may need the others when they are elsewhere."""
    weights.write.partition_and_serve(call, param)


@names.SERVE_PEERS.wraps(f"{_OPTIMIZER}.step", subclasses=_NEW_OPTIMIZER)
def serve_no_half_written_step(call: Call[T], optimizer: Optimizer, /) -> T:
    """It changes the shards, and another rank may have more batches."""
    return engine.steps.optimizer_step(call, optimizer)


@names.SERVE_PEERS.wraps(f"{_OPTIMIZER}.__init__")
def serve_no_moving_shards(call: Call[T], module: nn.Module) -> T:
    """It empties the shards for a moment."""
    return engine.steps.start_optimizer(call, module)


@names.SERVE_PEERS.wraps(f"{_ENGINE}.load_checkpoint")
def serve_no_half_loaded_shards(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """It changes the shards."""
    return engine.steps.load_checkpoint(call, deepspeed)


@names.SERVE_PEERS.wraps(f"{_ENGINE}.save_checkpoint")
@names.SERVE_PEERS.wraps(f"{_ENGINE}._zero3_consolidated_16bit_state_dict")
def save_on_every_rank(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """On one rank alone they hang."""
    return engine.steps.save(call, deepspeed)


@names.ENGINE_TRACKING.wraps(f"{_ENGINE}.backward")
def backward_together(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """Another rank may have skipped it, and an error in it leaves gradients behind."""
    return engine.steps.backward(call, deepspeed)


@names.ENGINE_TRACKING.wraps(f"{_ENGINE}._backward_prologue", optional=True)
def expect_end_of_backward(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """From 0.18.3 a plain `loss.backward()` runs the engine, and nothing tells it if that fails."""
    return engine.failures.begin_backward(call, deepspeed)


@names.ENGINE_TRACKING.wraps(f"{_COORDINATOR}.PartitionedParameterCoordinator.fetch_sub_module")
def drop_failed_fetch(call: Call[None], current_submodule: nn.Module) -> None:
    """A fetch that runs out of memory leaves its weights in flight for good."""
    engine.failures.fetch(call, current_submodule)


@names.ENGINE_TRACKING.wraps(f"{_ENGINE}.zero_grad")
@names.ENGINE_TRACKING.wraps(f"{_OPTIMIZER}.zero_grad")
def give_up_failed_batch(call: Call[T], part: DeepSpeedEngine | Optimizer, /) -> T:
    """Neither clears the buffers that a failed backward has filled."""
    return engine.failures.zero_grad(call, part)


@names.ENGINE_TRACKING.wraps(f"{_ENGINE}.__init__")
def start_engine(call: Call[None], deepspeed: DeepSpeedEngine, /, model: nn.Module) -> None:
    """The model may still have an earlier engine's hooks."""
    engine.lifecycle.start(call, deepspeed, model)


@names.ENGINE_TRACKING.wraps(f"{_OFFLOAD}.setup_zero_stage3_hooks")
def take_over(call: Call[None], offload: DeepSpeedZeRoOffload, /) -> None:
    """From here on the engine gathers for these modules."""
    engine.lifecycle.take_over(call, offload)


@names.ENGINE_TRACKING.wraps(f"{_OFFLOAD}.destroy")
def hand_back(call: Call[None], offload: DeepSpeedZeRoOffload, /) -> None:
    """It leaves a model that nothing gathers for."""
    engine.lifecycle.hand_back(call, offload)


@names.ENGINE_TRACKING.wraps(f"{_ENGINE}.forward")
@names.ENGINE_TRACKING.wraps(f"{_OFFLOAD}.partition_all_parameters")
def absorb_additions(call: Call[T], part: EnginePart, /) -> T:
    """DeepSpeed takes every parameter and module of its model to be its own, and crashes on a later adapter."""
    return engine.lifecycle.absorb_first(call, part)


@names.ENGINE_TRACKING.installs("deepspeed")
def follow_modules(_: ModuleType) -> AbstractContextManager[None]:
    """Models change after they are built, and some were built before the plugin came."""
    return engine.lifecycle.following()


@names.ENGINELESS_FORWARD.wraps(f"{_INIT}._post_init_method")
def adopt_new_module(call: Call[None], module: nn.Module) -> None:
    """It is partitioned now, and may never get an engine."""
    engine.tracking.adopt_built(call, module)


@names.ENGINELESS_FORWARD.wraps(f"{_INIT}.__init__")
def adopt_converted_module(call: Call[None], init: Init, /) -> None:
    """The same for `zero.Init(module=...)`."""
    engine.tracking.adopt_converted(call, init)


@names.ENGINELESS_FORWARD.wraps(f"{_INIT_BASE}._set_dtype")
def note_budget(call: Call[None], init: Init, /, ds_config: DeepSpeedConfig | None) -> None:
    """zero.Init keeps nothing of `stage3_max_live_parameters`, which bounds a model without an engine too."""
    engine.tracking.note_budget(call, init, ds_config)


@names.ENGINELESS_FORWARD.installs("deepspeed")
def adopt_existing_modules(_: ModuleType) -> AbstractContextManager[None]:
    """The same for what was partitioned before the plugin came."""
    return engine.lifecycle.adopting()


@names.DTYPE_CAST.wraps(f"{_ENGINE}.backward")
@names.DTYPE_CAST.wraps(f"{_OPTIMIZER}.step", subclasses=_NEW_OPTIMIZER)
def train_unless_cast(call: Call[T], part: EnginePart, /) -> T:
    """The step would update buffers that the cast shards have left."""
    return engine.lifecycle.train_unless_cast(call, part)


@names.LOCKSTEP.wraps(f"{_ENGINE}.__init__")
def start_lockstep(call: Call[None], deepspeed: DeepSpeedEngine, /) -> None:
    """Whether ranks can diverge depends on the model and the config."""
    engine.lockstep.start_if_needed(call, deepspeed)


@names.LOCKSTEP.wraps(f"{_INIT}._all_gather")
def gather_in_step(call: Call[object], param_list: list[nn.Parameter], async_op: bool) -> object:
    """Another rank may be gathering other weights."""
    return engine.lockstep.gather_blocking(call, param_list, async_op)


@names.LOCKSTEP.wraps(_FETCH)
def fetch_in_step(call: Call[object], params: list[nn.Parameter]) -> object:
    """Another rank may be running another module."""
    return engine.lockstep.fetch(call, params)


@names.LOCKSTEP.wraps(f"{_COORDINATOR}.assert_ints_same_as_other_ranks")
def let_traces_differ(call: Call[None]) -> None:
    """DeepSpeed insists that all ranks have run the same modules."""
    engine.lockstep.compare_traces(call)


@names.LOCKSTEP.wraps(f"{_OPTIMIZER}.reduce_ready_partitions_and_remove_grads")
def queue_gradient(call: Call[None], optimizer: Optimizer, /, param: nn.Parameter) -> None:
    """Another rank may have no gradient for it."""
    engine.lockstep.reduce(call, optimizer, param)


@names.LOCKSTEP.wraps(f"{_OPTIMIZER}.independent_gradient_partition_epilogue")
def finish_backward(call: Call[T], optimizer: Optimizer, /) -> T:
    """Another rank may have more to reduce."""
    return engine.lockstep.finish_backward(call, optimizer)


@names.LOCKSTEP.wraps(f"{_OPTIMIZER}.step", subclasses=_NEW_OPTIMIZER)
def step_together(call: Call[T], optimizer: Optimizer, /) -> T:
    """Its collectives need no round each."""
    return engine.lockstep.step(call, optimizer)


@names.LOCKSTEP.wraps(f"{_ENGINE}.backward")
def backward_without_graph(call: Call[T], deepspeed: DeepSpeedEngine, /, loss: Tensor) -> T:
    """This rank may have skipped every trainable module."""
    return engine.lockstep.backward(call, deepspeed, loss)


@names.BLOCK_FETCH.installs("deepspeed")
def fetch_whole_blocks(_: ModuleType) -> AbstractContextManager[None]:
    """DeepSpeed gathers for each submodule, and LoRA makes three of every linear layer."""
    return engine.lifecycle.fetching_blocks()


@names.BLOCK_FETCH.wraps(f"{_OFFLOAD}.partition_all_parameters")
def drop_blocks(call: Call[None], offload: DeepSpeedZeRoOffload, /) -> None:
    """It is meant to free all that is gathered, and comes before every change of the shards."""
    engine.chores.release_all(call, offload)


@names.BLOCK_FETCH.wraps(f"{_OPTIMIZER}._post_step")
def gather_persistent_at_once(call: Call[None], optimizer: Optimizer, /) -> None:
    """It gathers the small weights one by one, and with default settings every LoRA matrix is small."""
    engine.chores.gather_persistent(call, optimizer)


@names.BLOCK_FETCH.wraps(f"{_ENGINE}.forward")
@names.BLOCK_FETCH.wraps(f"{_ENGINE}._forward_prologue", optional=True)
@names.BLOCK_FETCH.wraps(f"{_ENGINE}._forward_epilogue", optional=True)
def list_modules_quickly(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """Each forward walks the modules twice, and builds all their names on the way."""
    return engine.chores.list_modules_quickly(call, deepspeed)


@names.REQUIRES_GRAD.wraps(f"{_OPTIMIZER}.__init__")
def note_frozen_parameters(call: Call[None], optimizer: Optimizer, /, init_optimizer: torch.optim.Optimizer) -> None:
    """It drops them from the optimizer for good."""
    engine.freezing.start(call, optimizer, init_optimizer)


@names.REQUIRES_GRAD.wraps(f"{_ENGINE}.backward")
def notice_freezing(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """What is trained may have changed since."""
    return engine.freezing.backward(call, deepspeed)


@names.REQUIRES_GRAD.wraps(f"{_OPTIMIZER}.step", subclasses=_NEW_OPTIMIZER)
def end_window(call: Call[T], optimizer: Optimizer, /) -> T:
    """It may change again for the next step."""
    return engine.freezing.step(call, optimizer)


@names.REQUIRES_GRAD.wraps(f"{_OPTIMIZER}._prepare_sub_group")
def save_frozen(call: Call[None], optimizer: Optimizer, /, sub_group_id: int) -> None:
    """The step is about to move every parameter of the group."""
    engine.freezing.save(call, optimizer, sub_group_id)


@names.REQUIRES_GRAD.wraps(f"{_OPTIMIZER}._release_sub_group")
def restore_frozen(call: Call[None], optimizer: Optimizer, /, sub_group_id: int) -> None:
    """The step has moved the frozen ones too."""
    engine.freezing.restore(call, optimizer, sub_group_id)


@names.LIST_ARGUMENTS.wraps("deepspeed:runtime.zero.parameter_offload.apply_to_tensors_only")
def pass_the_callers_lists(call: Call[object], function: Callable[..., object], value: object) -> object:
    """What a module writes into a copy is lost, such as a causal video VAE's cache."""
    return engine.arguments.in_place(call, function, value)


@names.LIST_ARGUMENTS.wraps(f"{_OFFLOAD}.post_sub_module_forward_function")
def give_lists_back(call: Call[None], sub_module: nn.Module) -> None:
    """They still hold DeepSpeed's wrappers."""
    engine.arguments.unwrap(call, sub_module)


@names.TRUE_WEIGHTS.installs("deepspeed")
def answer_for_whole_weights(_: ModuleType) -> AbstractContextManager[None]:
    """Any line that touches a released weight would see an empty tensor."""
    return tensors.intercept.intercepting()


@names.TRUE_WEIGHTS.wraps(f"{_INIT}._zero_init_param")
def intercept_new_weight(call: Call[None], param: nn.Parameter) -> None:
    """Its parent's constructor may be about to initialize it."""
    tensors.intercept.after_partitioning(call, param)


@names.TRUE_WEIGHTS.wraps(f"{_INIT}._all_gather")
def notice_gather_by_hand(call: Call[T], param_list: list[nn.Parameter]) -> T:
    """After `param.all_gather()`, code expects an ordinary parameter."""
    return tensors.intercept.after_gather(call, param_list)


@names.TRUE_WEIGHTS.wraps(f"{_INIT}._partition")
def notice_release(call: Call[None], param_list: list[nn.Parameter], has_been_updated: bool) -> None:
    """It drops what was written to the gathered copy."""
    tensors.intercept.around_release(call, param_list, has_been_updated)


@names.TRUE_WEIGHTS.wraps(f"{_COORDINATOR}.PartitionedParameterCoordinator.fetch_sub_module")
@names.TRUE_WEIGHTS.wraps(f"{_COORDINATOR}.PartitionedParameterCoordinator.release_sub_module")
@names.TRUE_WEIGHTS.wraps(f"{_COORDINATOR}.PartitionedParameterCoordinator.release_and_reset_all")
@names.TRUE_WEIGHTS.wraps(f"{_OPTIMIZER}.reduce_ready_partitions_and_remove_grads")
@names.TRUE_WEIGHTS.wraps("deepspeed:runtime.zero.stage3.count_used_parameters_in_backward", optional=True)
def keep_the_step_fast(call: Call[T]) -> T:
    """These touch every parameter many times in a step."""
    return tensors.intercept.unwatched(call)


@names.TRUE_WEIGHTS.wraps(f"{_ENGINE}.module_state_dict")
@names.TRUE_WEIGHTS.wraps(f"{_ENGINE}.load_module_state_dict")
def checkpoint_placeholders(call: Call[T]) -> T:
    """DeepSpeed's checkpoints hold placeholders on purpose, also where a model has a `state_dict` of its own."""
    return tensors.intercept.with_placeholders(call)


@names.TRUE_WEIGHTS.wraps(f"{_ENGINE}.backward")
def expect_outside_gradients(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    """A weight that is also used outside its module is reduced twice."""
    return engine.outside.around_backward(call, deepspeed)


@names.TRUE_WEIGHTS.wraps(f"{_OPTIMIZER}.independent_gradient_partition_epilogue")
def reduce_outside_gradients(call: Call[T], optimizer: Optimizer, /) -> T:
    """DeepSpeed's hooks have not seen them."""
    return engine.outside.finish_backward(call, optimizer)


@names.TRUE_WEIGHTS.wraps(f"{_OPTIMIZER}.step", subclasses=_NEW_OPTIMIZER)
def settle_before_step(call: Call[T], optimizer: Optimizer, /) -> T:
    """Writes and gradients that are still on their way would miss it."""
    return engine.outside.before_step(call, optimizer)


@names.TRUE_WEIGHTS.wraps(f"{_OPTIMIZER}.zero_grad")
def drop_outside_gradients(call: Call[T], optimizer: Optimizer, /) -> T:
    """They would leak into the next batch."""
    return engine.outside.zero_grad(call, optimizer)
