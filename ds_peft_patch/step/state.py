"""What the process, and each of its threads, knows about the models that it runs."""

from __future__ import annotations

import gc
import itertools
import weakref
from typing import TYPE_CHECKING, Any, ClassVar

from ds_peft_patch.ranks.threads import ThreadState
from ds_peft_patch.wrapping import T

if TYPE_CHECKING:
    from torch import nn

    from ds_peft_patch.step.blocks import Block
    from ds_peft_patch.step.engine import Engine
    from ds_peft_patch.step.engineless import EnginelessRunner
    from ds_peft_patch.step.runner import Frame
    from ds_peft_patch.step.saved import Place, SecondOrder
    from ds_peft_patch.upstream import Optimizer


class Models:
    current: ClassVar[Models]

    def __init__(self) -> None:
        self.engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()
        self.live: weakref.WeakSet[Engine] = weakref.WeakSet()  # those that have any module
        self.numbers = itertools.count()
        self.runner: EnginelessRunner | None = None  # for all other modules, while engineless_forward is in force
        self.driver: Optimizer | None = None  # that of the engine whose `backward` is running
        self.second_order: SecondOrder | None = None  # while a backward makes a graph
        self.are_reported = False  # whether the log has said how much of each a rank holds
        self.differentiating = False  # whether torch.autograd.grad is running, which adds to no `.grad`


class _InModels(ThreadState):
    def __init__(self) -> None:
        self.frames: list[Frame] = []  # the blocks that are running, outermost first
        self.layout: dict[nn.Module, Block | None] = {}  # the modules of the running models that have no engine
        self.watched: dict[int, list[Place]] = {}  # by storage: whole weights that autograd must not keep
        self.saving_hooks: list[Any] = []  # autograd's pairs of saved-tensor hooks, before torch 2.8
        self.suspended_hooks: list[Any] = []  # our pair, while torch.func runs


thread = _InModels()


def engine_of(module: nn.Module) -> Engine | None:
    reference = Models.current.engines.get(module)
    return reference() if reference else None


def existing(cls: type[T]) -> list[T]:
    """All instances, or none if nothing has been partitioned yet."""
    from deepspeed.runtime.zero import Init

    return [obj for obj in gc.get_objects() if issubclass(type(obj), cls)] if Init.param_id else []
