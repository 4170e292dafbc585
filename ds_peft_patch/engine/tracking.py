"""Which modules belong to which engine, and passing modules between an engine and the runner."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor, nn

from ds_peft_patch.engine import hooks
from ds_peft_patch.engine.blocks import Blocks
from ds_peft_patch.engine.gradients import GradientQueue
from ds_peft_patch.runner import forward
from ds_peft_patch.runner.fetcher import Fetcher
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import streams, write
from ds_peft_patch.weights.device import accelerator
from ds_peft_patch.weights.finding import first_sharded, sharded, sharded_among, sharded_in
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import Call

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.config import DeepSpeedConfig
    from deepspeed.runtime.zero import Init
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    EnginePart: TypeAlias = DeepSpeedEngine | DeepSpeedZeroOptimizer_Stage3 | DeepSpeedZeRoOffload


class Engine:
    """What the plugin knows of one ZeRO-3 engine. It lives on DeepSpeed's hook manager, as long as that does."""

    def __init__(self, offload: DeepSpeedZeRoOffload) -> None:
        self.offload = offload
        self.root: nn.Module = offload.module
        self.deepspeed: Callable[[], DeepSpeedEngine | None] = lambda: None  # a weak reference
        self.lockstep: GradientQueue | None = None  # if ranks may diverge
        self.stream = offload._DeepSpeedZeRoOffload__allgather_stream  # on which it gathers
        if (weight := first_sharded(self.root)) and (known := streams.start(weight.rank_device)):
            known.add_deepspeeds(self.stream)
        self.blocks = Blocks(offload, Fetcher(lambda: self.lockstep is not None, self.stream, patient=True))
        self.has_foreign_step = False  # whether the optimizer has a step of its own in place of ZeRO-3's
        self.changed = False  # whether modules or parameters may have been added since it was hooked
        self.running = False
        self.failed_at: int | None = None  # the count of collectives at an error, until the next forward
        self.backward_open = False  # whether one has begun and has not come to its end
        self.backward_failed = False  # and its gradients are still in DeepSpeed's buffers
        self.may_drop_gradients = False  # whether those buffers then hold nothing else that is wanted
        self.used_outside = False  # whether a trainable weight has ever been read outside its module
        self.outside: dict[ShardedParam, Tensor] = {}  # gradients from uses of weights outside their modules
        offload._zero_patch = self
        self._own(self.root.modules())

    @property
    def trains(self) -> bool:
        deepspeed = self.deepspeed()
        return not deepspeed or deepspeed.optimizer is not self.offload

    @property
    def budget(self) -> int:
        return self.offload._max_available_parameters_in_numel

    def await_prefetch(self, weight: ShardedParam) -> None:
        # It stays in the registry, so that DeepSpeed goes on to release it just as the other ranks do.
        if handle := vars(self.root).get("ds_inflight_param_registry", {}).get(weight.param):
            handle.wait()
            if not accelerator().is_synchronized_device():
                accelerator().synchronize(weight.rank_device)

    def add_gradient(self, weight: ShardedParam, grad: Tensor) -> None:
        if weight in self.outside:
            self.outside[weight].add_(grad.detach())
        elif weight.optimizer:
            self.outside[weight] = grad.detach().clone(memory_format=torch.contiguous_format)

    def need_in_backward(self, weight: ShardedParam) -> None:
        self.blocks.need_in_backward(weight)

    def has_additions(self) -> bool:
        """For when nothing has been watching the model."""
        deepspeed, params = self.deepspeed(), set(self.root.parameters())
        if not deepspeed or params != deepspeed.param_names.keys():
            return True
        return not all(map(sharded, params)) or any(engine_of(module) is not self for module in self.root.modules())

    def absorb_additions(self) -> None:
        """Partition and hook what was added after `deepspeed.initialize`, such as a second adapter."""
        if not self.changed:
            return
        if fresh := [param for param in self.root.parameters() if not sharded(param)]:
            anchor = sharded_in(self.root)[0]
            with write.writing([anchor], "running a model with a newly added adapter or module"):
                anchor.partition_alike(fresh)
        if unhooked := [module for module in self.root.modules() if engine_of(module) is not self]:
            hooks.add(self.offload, unhooked)
        if fresh or unhooked:
            self.forget_trace()
        self._own(self.root.modules())
        if engine := self.deepspeed():  # Its checkpoints look frozen parameters up here.
            engine.param_names = {param: name for name, param in self.root.named_parameters()}
        self.changed = False
        self.blocks.uninstall()

    def forget_trace(self) -> None:
        """Have DeepSpeed record anew the order of modules, by which it prefetches."""
        if not (coordinator := self.offload.param_coordinator).is_invalid_trace():
            coordinator._invalidate_trace()

    def retire(self, modules: Iterable[nn.Module]) -> list[ShardedParam]:
        """Hand those of `modules` that are this engine's to the runner. Returns their weights."""
        self.blocks.uninstall()
        mine = [module for module in modules if engine_of(module) is self]
        weights = sharded_among(param for module in mine for param in module._parameters.values())
        for weight in weights:
            weight.detach_engine()
        for module in mine:
            del runtime.engines[module]
            hooks.remove(module)
        for module in mine:
            forward.adopt(module)
        return weights

    def _own(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            forward.dismiss(module)
            runtime.engines[module] = weakref.ref(self)
            for weight in sharded_among(module._parameters.values()):
                weight.attach(self)


def engine_of(module: nn.Module) -> Engine | None:
    reference = runtime.engines.get(module)
    return reference() if reference else None


def all_engines() -> set[Engine]:
    return {engine for reference in set(runtime.engines.values()) if (engine := reference())}


def engine_of_weight(weight: ShardedParam | None) -> Engine | None:
    return engine if weight and isinstance(engine := weight.engine, Engine) else None


def engine_behind(part: EnginePart) -> Engine | None:
    """From DeepSpeed's engine, its optimizer or its hook manager."""
    part = vars(part).get("optimizer") if hasattr(type(part), "save_checkpoint") else part
    return getattr(getattr(part, "parameter_offload", part), "_zero_patch", None)


def notice_addition(parent: nn.Module, _: str, member: nn.Module | nn.Parameter | None) -> None:
    """torch's hook for a member that is being set on `parent`."""
    if engine := engine_of(parent) if runtime.engines else None:
        engine.changed = True
    elif sharded(member) or (isinstance(member, nn.Module) and forward.is_adopted(member)):
        adopt_unless_hooked(parent)


def adopt_unless_hooked(module: nn.Module) -> None:
    if "_forward_pre_hooks" in vars(module) and not hooks.is_hooked(module) and not engine_of(module):
        forward.adopt(module)


def adopt_tree(root: nn.Module) -> None:
    for module in filter(first_sharded, root.modules()):
        adopt_unless_hooked(module)


def adopt_built(call: Call[None], module: nn.Module) -> None:
    """`zero.Init` partitions a module that has just been built."""
    call()
    forward.adopt_if_partitioned(module)


def note_budget(call: Call[None], init: Init, config: DeepSpeedConfig | None) -> None:
    if config:
        init._zero_patch_budget = config.zero_config.max_live_parameters
    call()


def adopt_converted(call: Call[None], init: Init) -> None:
    """`zero.Init(module=...)` partitions a whole model."""
    call()
    if init.module is not None:
        adopt_tree(init.module)
