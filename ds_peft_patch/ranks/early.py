"""Before the ranks have connected: finding out through the store whether all of them are coming to the same call."""

from __future__ import annotations

import time

import psutil
import torch.distributed as dist

from ds_peft_patch import settings
from ds_peft_patch.ranks import groups, rendezvous
from ds_peft_patch.runtime import runtime


def before_collective(group: dist.ProcessGroup, tell: bool) -> None:
    """A rank that waits for this one elsewhere has not entered this collective, and so waits in vain."""
    if group.size() == dist.get_world_size():
        if tell:
            _store().set("entered", str(time.time()))
        runtime.early_collectives += 1


def all_come(key: str) -> bool:
    """Waits for every rank to make this call with the same key, or for one to enter a collective instead."""
    store, started = _store(), psutil.Process().create_time()  # It may hold the keys of a run before a restart.

    def overtaken() -> bool:
        return store.check(["entered"]) and float(store.get("entered")) > started

    patience = settings.timeout(at_least=groups.timeout_of(dist.group.WORLD))
    meeting = rendezvous.Meeting(store, tuple(range(dist.get_world_size())), patience, overtaken)
    try:
        keys = meeting.all_do("come", lambda: key)
    except rendezvous.Abandoned:
        return False
    runtime.early_collectives += 1
    return set(keys) == {key}


def _store() -> dist.Store:
    """The part of it for this place in the sequence of collectives."""
    prefix = f"ds_peft_patch/early/{runtime.early_collectives}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
