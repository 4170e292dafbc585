"""A model's life around its steps: its partitioning, and the start and end of an engine."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as torch_module

from ds_peft_patch.activity import Activity
from ds_peft_patch.errors import UnsupportedError, warn_once
from ds_peft_patch.patches import BLOCK_FETCH, CORE, ENGINE_TRACKING, ENGINELESS_FORWARD
from ds_peft_patch.ranks.threads import Threads
from ds_peft_patch.step import arrival, engineless, hooks, lockstep, saved, shapes
from ds_peft_patch.step.accessors import zero_inner_grad
from ds_peft_patch.step.calls import is_model
from ds_peft_patch.step.engine import Engine, all_engines, engine_behind, engines_in_order
from ds_peft_patch.step.phases import MODEL_CALLS
from ds_peft_patch.step.state import Models, engine_of, existing
from ds_peft_patch.step.updates import Updates
from ds_peft_patch.upstream import (
    INIT,
    INIT_BASE,
    OFFLOAD,
    OPTIMIZER,
    DeepSpeedEngine,
    Init,
    Offload,
    Optimizer,
)
from ds_peft_patch.weights import (
    Weights,
    cache,
    construction,
    convert,
    transfer,
    weight_of,
    weights_among,
    weights_in,
    write,
)
from ds_peft_patch.wrapping import Call, replaced

# Partitioning


@CORE.wraps(f"{INIT_BASE}.__init__")
def _note_budget(call: Call[None], init: Init, /, ds_config: Any) -> None:
    """zero.Init keeps nothing of `stage3_max_live_parameters`, which bounds a model without an engine too."""
    if ds_config:
        init._zero_patch_budget = ds_config.zero_config.max_live_parameters
        init._zero_patch_reuse = ds_config.zero_config.max_reuse_distance
    call()


@CORE.wraps(f"{INIT}._zero_init_param")
def _partition(call: Call[None], param: nn.Parameter) -> None:
    """All ranks are here, so it is the moment to open their channel. Later, one may need the others at any time."""
    Threads.current.trainer = threading.get_ident()
    if not param.is_contiguous():  # as the factors of an SVD are. DeepSpeed takes flat views.
        param.data = param.data.contiguous()
    call()
    construction.return_heap(param.ds_numel * param.element_size())
    Activity.current.announce(dist.get_rank(), dist.get_world_size())
    if weight := weight_of(param):
        transfer.serve_from_now_on(weight)
    if streams := Weights.current.streams:
        streams.note_write()


@ENGINELESS_FORWARD.wraps(f"{INIT}._post_init_method")
def _adopt_new_module(call: Call[None], module: nn.Module) -> None:
    """zero.Init partitions a module that has just been built, and that may never get an engine."""
    call()
    engineless.adopt_if_partitioned(module)


# An engine's start and end


def start_engine(call: Call[None], deepspeed: DeepSpeedEngine, model: nn.Module | None) -> None:
    """`DeepSpeedEngine.__init__`, which is wrapped as a trigger."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

    with _replacing_engine(model) if ENGINE_TRACKING.on and isinstance(model, nn.Module) else nullcontext():
        call()
    if not (engine := engine_behind(deepspeed)):
        return
    engine.deepspeed = weakref.ref(deepspeed)
    if known := Weights.current.streams:
        known.add_deepspeeds(None, [getattr(deepspeed.optimizer, "reduce_and_partition_stream", None)])
    if isinstance(deepspeed.optimizer, Stage3) and type(deepspeed.optimizer).step is not Stage3.step:
        engine.has_foreign_step = True
        warn_once(
            f"{type(deepspeed.optimizer).__name__} has a step of its own, which may change weights during "
            "backward. So block_fetch and lockstep are off, and a weight that is frozen during the run may still "
            "move. Run the same modules on every rank, and read or save weights only after engine.step()."
        )
    engine.take_over_gradients()
    if engine.trains:
        shapes.start_if_needed(deepspeed.optimizer, engine.budget)
    lockstep.start_if_wanted(engine, deepspeed)


@CORE.wraps(f"{OPTIMIZER}.__init__")
def _start_optimizer(
    call: Call[None], optimizer: Optimizer, /, module: nn.Module, init_optimizer: torch.optim.Optimizer
) -> None:
    """It moves the shards into flat buffers, and drops frozen parameters from the user's optimizer for good."""
    optimizer._zero_patch_updates = Updates(optimizer, init_optimizer)
    with write.by_deepspeed(weights_in(module), "in deepspeed.initialize"):
        call()
    for param in [param for param in getattr(init_optimizer, "state", ()) if weight_of(param)]:
        del init_optimizer.state[param]  # The optimizer has made it for the whole weight, and now steps flat shards.
    init_optimizer.zero_grad = functools.partial(zero_inner_grad, optimizer, init_optimizer.zero_grad)


@CORE.wraps(f"{OFFLOAD}.setup_zero_stage3_hooks")
def _hook_model(call: Call[None], offload: Offload, /) -> None:
    """From here on the engine gathers for these modules."""
    _route_calls(Engine(offload))
    call()


@ENGINE_TRACKING.wraps(f"{OFFLOAD}.destroy")
def _destroy(call: Call[None], offload: Offload, /) -> None:
    """`engine.destroy()` leaves a model that nothing gathers for."""
    call()
    if engine := engine_behind(offload):
        engine.gradients = None
        for weight in engine.retire(engine.root.modules()):
            weight.param._z3_optimizer = None
            convert.forget_optimizer_slot(weight)


@BLOCK_FETCH.wraps(f"{OPTIMIZER}.set_full_hp_param")
@BLOCK_FETCH.wraps(f"{OPTIMIZER}.set_local_hp_param")
def _set_master(call: Call[None], param: nn.Parameter) -> None:
    """In fp32, newer releases have the shard for the master."""
    call()
    cache.drop(weights_among([param]))


# Models from before the core started


@contextmanager
def following() -> Iterator[None]:
    """Find the weights and engines that exist, and notice what is added to a model."""
    from deepspeed import DeepSpeedEngine as Wrapper
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    with (
        saved.following_hooks(),
        torch_module.register_module_parameter_registration_hook(_notice_addition),
        torch_module.register_module_module_registration_hook(_notice_addition),
    ):
        try:
            for offload in existing(DeepSpeedZeRoOffload):
                if vars(offload).get("forward_hooks") and offload.forward_hooks[-1].id in offload.module._forward_hooks:
                    engine = engine_behind(offload) or Engine(offload)
                    engine.changed = ENGINE_TRACKING.on and engine.has_additions()
                    _route_calls(engine)
            for engine in engines_in_order():
                if not engine.changed:
                    engine.runner.install()
            for module in existing(nn.Module):
                weights_in(list(vars(module).get("_parameters", {}).values()))  # From now on they can be served.
                if isinstance(module, Wrapper):
                    _resume(module)
            yield
        finally:
            for module in list(Models.current.engines):
                MODEL_CALLS.detach(module)
            for weight in list(Weights.current.by_id.values()):
                weight.accept_gradients()
                arrival.unhook(weight)
            for engine in all_engines():
                engine.hand_back_gradients()


@ENGINELESS_FORWARD.installs("deepspeed")
@contextmanager
def _adopting() -> Iterator[None]:
    from deepspeed import DeepSpeedEngine as Wrapper

    with replaced(Models.current, "runner", runner := engineless.EnginelessRunner()):
        try:
            for module in existing(nn.Module):
                if "_modules" in vars(module) and not isinstance(module, Wrapper) and weights_in(module):
                    engineless.adopt(module)
            yield
        finally:
            for module in list(runner.adopted):
                engineless.restore(module)


def _resume(deepspeed: DeepSpeedEngine) -> None:
    if not (engine := engine_behind(deepspeed)) or engine not in all_engines():
        return
    engine.deepspeed = weakref.ref(deepspeed)
    for weight in weights_in(engine.root):
        if weight.engine is engine:
            arrival.hook(weight)
    engine.take_over_gradients()


def _route_calls(engine: Engine) -> None:
    """Go around the engine's hooks on the modules that users call: the root, and the models inside it."""
    for module in engine.root.modules() if ENGINE_TRACKING.on else ():
        if module is engine.root or is_model(module):
            MODEL_CALLS.attach(module)


def _notice_addition(parent: nn.Module, _: str, member: nn.Module | nn.Parameter | None) -> None:
    """torch's hook for a member that is being set on `parent`."""
    if engine := engine_of(parent) if Models.current.engines else None:
        engine.changed = ENGINE_TRACKING.on
        for module in member.modules() if engine.running and isinstance(member, nn.Module) else ():
            hooks.allow_flag(module)
    elif weight_of(member) or (isinstance(member, nn.Module) and engineless.is_adopted(member)):
        engineless.adopt(parent)


@contextmanager
def _replacing_engine(model: nn.Module) -> Iterator[None]:
    """Around a new engine's start: an earlier one's hooks would run twice, and would take its gradients."""
    weights = weights_in(model)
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
        convert.forget_optimizer_slot(weight)
    for optimizer in set(taken.values()):
        for hook in optimizer._grad_acc_hooks:
            hook.remove()
