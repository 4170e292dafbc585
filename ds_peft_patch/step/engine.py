"""What the plugin knows of each ZeRO-3 engine, and which modules are that engine's."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError, warn_once
from ds_peft_patch.patches import GRADIENTS
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.step import arrival, engineless, gradients, hooks
from ds_peft_patch.step.accumulation import Accumulation, Drop
from ds_peft_patch.step.engine_runner import EngineRunner
from ds_peft_patch.step.fetcher import Fetcher
from ds_peft_patch.step.gradients import Gradients
from ds_peft_patch.step.renewal import Renewal
from ds_peft_patch.step.state import Models, engine_of
from ds_peft_patch.step.updates import updates_of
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
        self.gradients: Gradients | None = None  # unless DeepSpeed's own hooks reduce them
        self.unanswered = ""  # between a backward and the step, why `p.grad` is None in that case
        self.lockstep: Channel | None = None  # if ranks may diverge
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
        self.renewal: Renewal | None = None  # during a step
        self.steps = 0  # of the optimizer
        self.number = next(Models.current.numbers)
        offload._zero_patch = self
        Models.current.live.add(self)
        self._own(self.root.modules())

    @property
    def trains(self) -> bool:
        deepspeed = self.deepspeed()
        return not deepspeed or deepspeed.optimizer is not self.offload

    @property
    def drives(self) -> bool:
        """Whether its own `backward` is running."""
        return getattr(Models.current.driver, "parameter_offload", None) is self.offload

    def await_prefetch(self, weight: Weight) -> None:
        # It stays in the registry, so that DeepSpeed goes on to release it just as the other ranks do.
        if handle := vars(self.root).get("ds_inflight_param_registry", {}).get(weight.param):
            handle.wait()
            if not accelerator().is_synchronized_device():
                accelerator().synchronize(weight.rank_device)

    def take_over_gradients(self) -> None:
        deepspeed = self.deepspeed()
        if GRADIENTS.on and deepspeed and self.trains and not self.gradients and not gradients.obstacle(deepspeed):
            self.gradients = Gradients(deepspeed.optimizer, updates_of(deepspeed.optimizer).may_join)

    def hand_back_gradients(self) -> None:
        if self.gradients:
            self.gradients.close()
            self.gradients = None

    @property
    def has_gradients(self) -> bool:
        """Whether a backward has brought some since the last `engine.step()`."""
        return self.gradients.are_shown if self.gradients else bool(self.unanswered)

    def take_gradient(self, weight: Weight) -> None:
        """From `weight.param.grad`, where autograd has just put it."""
        if self.gradients and self.gradients.takes(weight):
            grad = arrival.pop_gradient(weight)
            if weight.numel:
                self.gradients.add(weight, grad, Models.current.driver)

    def show_gradient(self, weight: Weight) -> Tensor | None:
        self._warn_if_unanswered()
        return self.gradients.show(weight) if self.gradients else None

    def assign_gradient(self, weight: Weight, value: Tensor | None) -> bool:
        """False if the weight's gradient is not ours to keep."""
        self._warn_if_unanswered()
        if not self.gradients or not self.gradients.takes(weight):
            return False
        self.gradients.drop([weight], Drop.ALL) if value is None else self.gradients.assign(weight, value)
        return True

    def drop_gradients(self, module: nn.Module, drop: Drop, *, to_none: bool) -> None:
        self._warn_if_unanswered()
        if self.gradients and (self.has_gradients or (drop is Drop.ALL and not self.gradients.accumulation.is_spent)):
            weights = [weight for weight in weights_in(module) if weight.engine is self]
            self.gradients.drop(weights, drop, to_none=to_none)

    def end_batch(self) -> None:
        """From now on `p.grad` is None, and `zero_grad` leaves what has been accumulated."""
        self.unanswered = ""
        if self.gradients:
            self.gradients.accumulation.in_batch = False

    def gradient_store(self) -> Accumulation | None:
        return self.gradients.accumulation if self.gradients else None

    def _warn_if_unanswered(self) -> None:
        if self.unanswered:
            warn_once(
                f"p.grad is None and zero_grad() drops nothing, as without the plugin, because {self.unanswered}. "
                "Clip with gradient_clipping in the DeepSpeed config, and read with deepspeed.utils.safe_get_full_grad."
            )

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
        if self.gradients and any(weight.id in self.gradients.reducer.trained for weight in weights):
            self.hand_back_gradients()  # The program may go on stepping this engine.
        for weight in weights:
            arrival.unhook(weight)
            weight.detach()
        for module in mine:
            del Models.current.engines[module]
            hooks.remove(module)
        for module in mine:
            engineless.adopt(module)
        if not any(engine_of(module) is self for module in self.root.modules()):
            Models.current.live.discard(self)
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
                arrival.hook(weight)


def all_engines() -> set[Engine]:
    return set(Models.current.live)


def engines_in_order() -> list[Engine]:
    """The oldest first, and so the same on all ranks."""
    return sorted(all_engines(), key=lambda engine: engine.number)


def engine_of_weight(weight: Weight | None) -> Engine | None:
    return engine if weight and isinstance(engine := weight.engine, Engine) else None


def engine_behind(part: DeepSpeedEngine | Optimizer | Offload) -> Engine | None:
    """From DeepSpeed's engine, its optimizer or its hook manager."""
    part = vars(part).get("optimizer") if hasattr(type(part), "save_checkpoint") else part
    return getattr(getattr(part, "parameter_offload", part), "_zero_patch", None)
