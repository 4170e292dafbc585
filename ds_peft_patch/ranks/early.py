"""Before the ranks have connected: finding out through the store whether all of them are coming to the same call."""

from __future__ import annotations

import json
import time

import psutil
import torch.distributed as dist

from ds_peft_patch.ranks import rendezvous, setup
from ds_peft_patch.ranks.counter import count_on
from ds_peft_patch.ranks.transport import patience_to_connect, timeout_of


class Early:
    """A rank's place is the default group's count of collectives, and the calls of other kinds since that changed.

    A count of our own would not do: a rank's core may start before a barrier, and another's after it.
    """

    def __init__(self) -> None:
        self._count, self._others = 0, 0

    def before_collective(self, group: dist.ProcessGroup) -> None:
        """A rank that waits for this one elsewhere has not entered this collective, and so waits in vain."""
        if group.size() == dist.get_world_size():
            self._store().set("entered", json.dumps([time.time(), dist.get_rank(), setup.mine()]))
            self._others += 1

    def all_come(self, key: str) -> bool:
        """Waits for every rank to make this call with the same key, or for one to enter a collective instead."""
        store, started = self._store(), psutil.Process().create_time()  # It may hold keys from before a restart.

        def overtaken() -> bool:
            when, rank, theirs = json.loads(store.get("entered")) if store.check(["entered"]) else (0, 0, {})
            if when > started:  # That rank may be loading too, only without this patch.
                setup.require_equal({dist.get_rank(): setup.mine(), rank: theirs})
            return when > started

        patience = patience_to_connect(timeout_of(dist.group.WORLD))
        meeting = rendezvous.Meeting(store, tuple(range(dist.get_world_size())), patience, overtaken)
        try:
            keys = meeting.all_do("come", lambda: key)
        except rendezvous.Abandoned:
            return False
        self._others += 1
        return set(keys) == {key}

    def _store(self) -> dist.Store:
        """The part of it for this rank's place."""
        if (count := count_on(dist.group.WORLD)) != self._count:
            self._count, self._others = count, 0
        prefix = f"ds_peft_patch/early/{self._count}/{self._others}"
        return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
