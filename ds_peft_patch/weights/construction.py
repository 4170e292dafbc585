"""Building modules while `zero.Init` is open, which empties each parameter as soon as its own module is built."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch.distributed as dist
from torch import nn

from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.upstream import Init
from ds_peft_patch.weights.state import Weights, thread
from ds_peft_patch.wrapping import replaced

_INTEGRATION = "transformers.integrations.deepspeed"
_HEAP_STEP = 1 << 23  # bytes


def active_init() -> Init | None:
    """The `zero.Init` that is partitioning new modules now, if any."""
    init = getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "top_level_context", None)
    return init if init and init.patched else None


def group_for_new_weights() -> dist.ProcessGroup:
    init = active_init()
    return (init and init.ds_process_group) or dist.group.WORLD


def all_ranks_build(name: str, *, briefly: bool = False) -> bool:
    """Whether every rank is about to build this model. `briefly` is for one that stock builds without the others."""
    peers = Peers.current
    if not dist.is_initialized():
        return not briefly
    if channel := peers.connected(group := group_for_new_weights()):
        return len(channel.together(f"loading {name}", name, patient=not briefly).notes) == channel.size
    return bool(peers.channels) or group is not dist.group.WORLD or peers.early.all_come(name, briefly=briefly)


def init_of_live_config(**options: object) -> Init:
    """Not yet entered."""
    from deepspeed.runtime import zero

    return zero.Init(config_dict_or_path=sys.modules[_INTEGRATION].deepspeed_config(), **options)


def is_config_live() -> bool:
    """Whether transformers opens a `zero.Init` for what it builds. It goes by a global config."""
    return bool((integration := sys.modules.get(_INTEGRATION)) and integration.is_deepspeed_zero3_enabled())


def live_config(config: object) -> AbstractContextManager[None]:
    if not (integration := sys.modules.get(_INTEGRATION)):
        return nullcontext()
    return replaced(integration, "_hf_deepspeed_config_weak_ref", lambda: config)


@contextmanager
def unpartitioned() -> Iterator[None]:
    with suspended(), live_config(None):
        yield


def before_init(action: Callable[[], None]) -> AbstractContextManager[None]:
    """Run `action` when the block first enters a `zero.Init`."""
    return replaced(thread, "before_init", [action])


def on_enter() -> None:
    if thread.before_init:
        thread.before_init.pop()()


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


def return_heap(freed: int) -> None:
    """After a whole weight of so many bytes has gone. Between the shards, glibc would keep about all that it had."""
    weights = Weights.current
    weights.freed += freed
    if weights.freed >= _HEAP_STEP:
        weights.freed = 0
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
