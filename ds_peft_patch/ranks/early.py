"""Before the ranks have connected: finding out through the store whether all of them are coming to the same call."""

from __future__ import annotations

import time

import psutil
import torch.distributed as dist

from ds_peft_patch import settings
from ds_peft_patch.ranks import rendezvous
from ds_peft_patch.ranks.counter import count_on
from ds_peft_patch.ranks.transport import timeout_of


class Early:
    """A rank's place is the default group's count of collectives, and the calls of other kinds since that changed.

    A count of our own would not do: a rank's core may start before a barrier, and another's after it.
    """

    def __init__(self) -> None:
        self._count, self._others = 0, 0

    def before_collective(self, group: dist.ProcessGroup) -> None:
        """A rank that waits for this one elsewhere has not entered this collective, and so waits in vain."""
        if group.size() == dist.get_world_size():
            self._store().set("entered", str(time.time()))
            self._others += 1

    def all_come(self, key: str) -> bool:
        """Waits for every rank to make this call with the same key, or for one to enter a collective instead."""
        store, started = self._store(), psutil.Process().create_time()  # It may hold keys from before a restart.

        def overtaken() -> bool:
            return store.check(["entered"]) and float(store.get("entered")) > started

        patience = settings.timeout(at_least=timeout_of(dist.group.WORLD))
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
