"""An engine's start and end, and engines that started while the plugin was not in force."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.modules import module as torch_module

from ds_peft_patch import versions
from ds_peft_patch.architectures import registry
from ds_peft_patch.engine import calls, linear, tracking
from ds_peft_patch.engine.tracking import Engine, all_engines, engine_behind, engine_of
from ds_peft_patch.errors import UnsupportedError, warn_once
from ds_peft_patch.runner import backward, forward
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights.finding import sharded_in
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    from ds_peft_patch.engine.tracking import EnginePart


@contextmanager
def following() -> Iterator[None]:
    """Notice modules built around partitioned weights, additions to an engine's model, and the engines that exist."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    versions.warn_if_untested()
    registry.load_entry_points()
    with (
        backward.following_hooks(),
        torch_module.register_module_parameter_registration_hook(tracking.notice_addition),
        torch_module.register_module_module_registration_hook(tracking.notice_addition),
    ):
        try:
            for offload in _existing(DeepSpeedZeRoOffload):
                if vars(offload).get("forward_hooks") and offload.forward_hooks[-1].id in offload.module._forward_hooks:
                    engine = engine_behind(offload) or Engine(offload)
                    engine.changed = engine.has_additions()
                    calls.watch(engine)
            for module in _existing(nn.Module):
                sharded_in(list(vars(module).get("_parameters", {}).values()))  # From now on it can be served.
            yield
        finally:
            runtime.restore_modules()


@contextmanager
def adopting() -> Iterator[None]:
    """Give the runner the partitioned modules without an engine, those that exist and those to come."""
    from deepspeed import DeepSpeedEngine

    with forward.adopting():
        for module in _existing(nn.Module):
            if "_modules" in vars(module) and not isinstance(module, DeepSpeedEngine) and sharded_in(module):
                tracking.adopt_unless_hooked(module)
        yield


@contextmanager
def fetching_blocks() -> Iterator[None]:
    try:
        with replaced(runtime, "fetching_blocks", True), linear.without_function():
            for engine in all_engines():
                if not engine.changed:
                    engine.blocks.install()
            yield
    finally:
        for engine in all_engines():
            engine.blocks.uninstall()


def start(call: Call[None], deepspeed: DeepSpeedEngine, model: nn.Module) -> None:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer

    with _detach_previous_engine(model):
        call()
    if engine := engine_behind(deepspeed):
        engine.deepspeed = weakref.ref(deepspeed)
        if runtime.streams:
            runtime.streams.add_deepspeeds(None, [getattr(deepspeed.optimizer, "reduce_and_partition_stream", None)])
        if isinstance(deepspeed.optimizer, Optimizer) and type(deepspeed.optimizer).step is not Optimizer.step:
            engine.has_foreign_step = True
            warn_once(
                f"{type(deepspeed.optimizer).__name__} has a step of its own, which may change weights during "
                "backward. So block_fetch and lockstep are off, and a weight that is frozen during the run may still "
                "move. Run the same modules on every rank, and read or save weights only after engine.step()."
            )


def take_over(call: Call[None], offload: DeepSpeedZeRoOffload) -> None:
    """DeepSpeed hooks the model."""
    calls.watch(Engine(offload))
    call()


def hand_back(call: Call[None], offload: DeepSpeedZeRoOffload) -> None:
    """`engine.destroy()`."""
    call()
    if engine := engine_behind(offload):
        for weight in engine.retire(engine.root.modules()):
            weight.detach_optimizer()


def absorb_first(call: Call[T], part: EnginePart) -> T:
    if engine := engine_behind(part):
        engine.absorb_additions()
    return call()


def train_unless_cast(call: Call[T], part: EnginePart) -> T:
    if runtime.cast_weights and (engine := engine_behind(part)) and engine in [w.engine for w in runtime.cast_weights]:
        raise UnsupportedError(
            "trained weights were cast to another dtype after deepspeed.initialize, and the optimizer's buffers "
            "cannot follow.\nCast them back before training on, or cast before deepspeed.initialize."
        )
    return call()


@contextmanager
def _detach_previous_engine(model: nn.Module) -> Iterator[None]:
    """Around a new engine's start: an earlier one's hooks would run twice, and would take its gradients."""
    weights = sharded_in(model)
    trained = [id(weight.param.ds_tensor) for weight in weights if weight.param.requires_grad]
    if len(set(trained)) < len(trained):
        raise UnsupportedError(
            "an Embedding made by from_pretrained shares its shards with another trainable parameter, and DeepSpeed "
            "would keep the updates of only one.\nTie them instead: embedding.weight = other.weight."
        )
    modules = list(model.modules())
    for engine in {engine for module in modules if (engine := engine_of(module))}:
        engine.retire(modules)
    earlier = {weight: optimizer for weight in weights if (optimizer := weight.optimizer)}
    yield
    taken = {weight: optimizer for weight, optimizer in earlier.items() if weight.param._z3_optimizer is not optimizer}
    for weight in taken:
        weight.forget_optimizer_slot()
    for optimizer in set(taken.values()):
        for hook in optimizer._grad_acc_hooks:
            hook.remove()


def _existing(cls: type[T]) -> list[T]:
    """All instances, or none if nothing has been partitioned yet."""
    from deepspeed.runtime.zero import Init

    return [obj for obj in gc.get_objects() if issubclass(type(obj), cls)] if Init.param_id else []
