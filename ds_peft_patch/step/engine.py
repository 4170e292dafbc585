"""What the plugin knows of each ZeRO-3 engine, and which modules are that engine's."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError, warn_once
from ds_peft_patch.step import engineless, hooks
from ds_peft_patch.step.engine_runner import EngineRunner
from ds_peft_patch.step.fetcher import Fetcher
from ds_peft_patch.step.gradients import GradientQueue
from ds_peft_patch.step.state import Models, engine_of
from ds_peft_patch.upstream import DeepSpeedEngine, Offload, Optimizer
from ds_peft_patch.weights import (
    PIN,
    Weight,
    Weights,
    convert,
    first_weight,
    streams,
    weight_of,
    weights_among,
    weights_in,
    write,
)
from ds_peft_patch.weights.streams import accelerator


class Engine:
    """It lives on DeepSpeed's hook manager, as long as that does."""

    def __init__(self, offload: Offload) -> None:
        self.offload = offload
        self.root: nn.Module = offload.module
        self.deepspeed: Callable[[], DeepSpeedEngine | None] = lambda: None  # a weak reference
        self.lockstep: GradientQueue | None = None  # if ranks may diverge
        self.lockstep_ends = False  # at the next optimizer step
        self.budget: int = offload._max_available_parameters_in_numel
        self.stream = offload._DeepSpeedZeRoOffload__allgather_stream  # on which it gathers
        if (weight := first_weight(self.root)) and (known := streams.start(weight.rank_device)):
            known.add_deepspeeds(self.stream)
        self.runner = EngineRunner(offload, Fetcher(lambda: self.lockstep is not None, self.stream, patient=True))
        self.has_foreign_step = False  # whether the optimizer has a step of its own in place of ZeRO-3's
        self.changed = False  # whether modules or parameters may have been added since it was hooked
        self.running = False  # whether a forward of its model is under way
        self.failed_at: int | None = None  # the count of collectives at an error, until the next forward
        self.backward_open = False  # whether one has begun and has not come to its end
        self.backward_failed = False  # and its gradients are still in DeepSpeed's buffers
        self.may_drop_gradients = False  # whether those buffers then hold nothing else that is wanted
        self.used_outside = False  # whether a trainable weight has ever been read outside its module
        self.outside: dict[Weight, Tensor] = {}  # gradients from uses of weights outside their modules
        self._trained: list[Weight] = []
        offload._zero_patch = self
        self._own(self.root.modules())

    @property
    def trains(self) -> bool:
        deepspeed = self.deepspeed()
        return not deepspeed or deepspeed.optimizer is not self.offload

    def trained(self, optimizer: Optimizer) -> list[Weight]:
        """The weights that a step changes. DeepSpeed settles on them at the start."""
        self._trained = self._trained or weights_among(param for group in optimizer.fp16_groups for param in group)
        return self._trained

    def await_prefetch(self, weight: Weight) -> None:
        # It stays in the registry, so that DeepSpeed goes on to release it just as the other ranks do.
        if handle := vars(self.root).get("ds_inflight_param_registry", {}).get(weight.param):
            handle.wait()
            if not accelerator().is_synchronized_device():
                accelerator().synchronize(weight.rank_device)

    def add_gradient(self, weight: Weight, grad: Tensor) -> None:
        if weight in self.outside:
            self.outside[weight].add_(grad.detach())
        elif weight.optimizer:
            self.outside[weight] = grad.detach().clone(memory_format=torch.contiguous_format)

    def undo_cast(self) -> None:
        """Before a training forward. The optimizer's buffers cannot follow a cast, and DeepSpeed goes on without it."""
        if any(weight.engine is self for weight in Weights.current.cast):
            dtypes = {w: w.engine_dtype for w in weights_in(self.root) if w.engine_dtype not in (None, w.dtype)}
            convert.cast(dtypes, "casting the weights back for training")
            warn_once(
                "trained weights were cast after deepspeed.initialize, and are now cast back to go on training. "
                "To train in another dtype, set it in the DeepSpeed config."
            )

    def refuse_cast_weights(self) -> None:
        """A step would update buffers that the cast shards have left."""
        if any(weight.engine is self for weight in Weights.current.cast):
            raise UnsupportedError(
                "trained weights were cast to another dtype in the middle of a step, and the optimizer's buffers "
                "cannot follow.\nCast them after engine.step(), or before deepspeed.initialize."
            )

    def end_uses(self) -> None:
        """After backward. DeepSpeed never hears that a module whose inputs need no gradient has finished."""
        for weight in list(Weights.current.by_id.values()):
            if weight.users and PIN not in weight.users and weight.engine is self:
                weight.users.clear()

    def has_additions(self) -> bool:
        """For when nothing has been watching the model."""
        deepspeed, params = self.deepspeed(), set(self.root.parameters())
        if not deepspeed or params != deepspeed.param_names.keys():
            return True
        return not all(map(weight_of, params)) or any(engine_of(module) is not self for module in self.root.modules())

    def absorb_additions(self, *, must: bool = False) -> None:
        """Partition and hook what all ranks have added after `deepspeed.initialize`, such as a second adapter.

        What one rank has added alone is left as it is, but DeepSpeed's step `must` have all parameters partitioned.
        """
        if not self.changed:
            return
        new = [module for module in self.root.modules() if engine_of(module) is not self]
        fresh = [param for param in self.root.parameters() if not weight_of(param)]
        unhooked = [module for module in new if next(module.parameters(), None) is not None]
        for module in new:
            hooks.allow_flag(module)
        if fresh or unhooked:
            anchor, count = weights_in(self.root)[0], sum(param.numel() for param in fresh)
            what = f"running a model with {len(unhooked)} new modules and {count:,} new parameters"
            with write.writing([anchor], what, optional=not (fresh and must)) as agreed:
                if not agreed:
                    self.changed = bool(fresh)
                    return
                convert.partition_alike(anchor, fresh)
            self._own(unhooked)
            hooks.add(self.offload, unhooked)
            self.forget_trace()
        self._own([module for module in self.root.modules() if engine_of(module) is self])
        self.changed, names = False, {param: name for name, param in self.root.named_parameters()}
        if names != getattr(engine := self.deepspeed(), "param_names", None) or unhooked:
            self.runner.uninstall()
        if engine:  # Its checkpoints look frozen parameters up here.
            engine.param_names = names

    def forget_trace(self) -> None:
        """Have DeepSpeed record anew the order of modules, by which it prefetches."""
        if not (coordinator := self.offload.param_coordinator).is_invalid_trace():
            coordinator._invalidate_trace()

    def retire(self, modules: Iterable[nn.Module]) -> list[Weight]:
        """Hand those of `modules` that are this engine's to the engineless runner. Returns their weights."""
        self.runner.uninstall()
        mine = [module for module in modules if engine_of(module) is self]
        weights = weights_among(param for module in mine for param in module._parameters.values())
        for weight in weights:
            weight.detach()
        for module in mine:
            del Models.current.engines[module]
            hooks.remove(module)
        for module in mine:
            engineless.adopt(module)
        return weights

    def _own(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            engineless.restore(module)
            Models.current.engines[module] = weakref.ref(self)
            for weight in weights_among(module._parameters.values()):
                if weight.parked_from:  # An engine computes on the rank's device.
                    weight.data = weight.data.to(weight.rank_device)
                    convert.follow_device(weight)
                weight.attach(self)


def all_engines() -> set[Engine]:
    return {engine for reference in set(Models.current.engines.values()) if (engine := reference())}


def engine_of_weight(weight: Weight | None) -> Engine | None:
    return engine if weight and isinstance(engine := weight.engine, Engine) else None


def engine_behind(part: DeepSpeedEngine | Optimizer | Offload) -> Engine | None:
    """From DeepSpeed's engine, its optimizer or its hook manager."""
    part = vars(part).get("optimizer") if hasattr(type(part), "save_checkpoint") else part
    return getattr(getattr(part, "parameter_offload", part), "_zero_patch", None)
