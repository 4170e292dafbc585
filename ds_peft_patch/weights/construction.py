"""Building modules while `zero.Init` is open, which empties each parameter as soon as its own module is built."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import nn

from ds_peft_patch.wrapping import wrapped

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init


def active_init() -> Init | None:
    """The `zero.Init` that is partitioning new modules now, if any."""
    init = getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "top_level_context", None)
    return init if init and init.patched else None


def group_for_new_weights() -> dist.ProcessGroup:
    init = active_init()
    return (init and init.ds_process_group) or dist.group.WORLD


@contextmanager
def before_init(action: Callable[[], None]) -> Iterator[None]:
    """Run `action` when the block first opens a `zero.Init`."""
    from deepspeed.runtime.zero.partition_parameters import InsertPostInitMethodToModuleSubClasses

    pending = [action]

    def enter(original: Callable[[Init], object], init: Init) -> object:
        if pending and init.enabled:
            pending.pop()()
        return original(init)

    with wrapped(InsertPostInitMethodToModuleSubClasses, "__enter__", enter):
        yield


@contextmanager
def suspended() -> Iterator[None]:
    if not (init := active_init()):
        yield
        return
    init.unpatch_init_and_builtins()
    try:
        yield
    finally:
        init.patch_init_and_builtins()


@contextmanager
def deferred(init: Init, existing: nn.Module, result: nn.Module) -> Iterator[None]:
    """Partition what the block adds to `existing` only at its end, for code that initializes its children's weights."""
    before = set(existing.parameters())
    with suspended():
        yield
    init._convert_to_zero_parameters([p for p in result.parameters() if p not in before and not p.is_meta])
