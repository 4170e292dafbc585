"""Before the ranks have connected: finding out through the store whether all of them are coming to the same call."""

from __future__ import annotations

import json
import math
import time

import psutil
import torch.distributed as dist

from ds_peft_patch.ranks import rendezvous, setup
from ds_peft_patch.ranks.counter import count_on
from ds_peft_patch.ranks.transport import patience_to_connect, timeout_of

BRIEF = 20.0  # seconds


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

    def all_come(self, key: str, *, briefly: bool = False) -> bool:
        """Waits for every rank to make this call with the same key, or for one to enter a collective instead."""
        deadline = time.monotonic() + (BRIEF if briefly else math.inf)
        store, started = self._store(), psutil.Process().create_time()  # It may hold keys from before a restart.

        def overtaken() -> bool:
            when, rank, theirs = json.loads(store.get("entered")) if store.check(["entered"]) else (0, 0, {})
            if when > started:  # That rank may be loading too, only without this patch.
                setup.require_equal({dist.get_rank(): setup.mine(), rank: theirs})
            return when > started or time.monotonic() > deadline

        patience = patience_to_connect(timeout_of(dist.group.WORLD))
        meeting = rendezvous.Meeting(store, tuple(range(dist.get_world_size())), patience, overtaken)
        try:
            verdict = "all" if set(meeting.all_do("come", lambda: key)) == {key} else "differing"
        except rendezvous.Abandoned:
            verdict = "some"
        if meeting.nonce:  # The last rank may come just as another gives up. The first to say what happened is right.
            verdict = store.compare_set(f"{meeting.nonce}/verdict", "", verdict).decode()
        self._others += verdict != "some"
        return verdict == "all"

    def _store(self) -> dist.Store:
        """The part of it for this rank's place."""
        if (count := count_on(dist.group.WORLD)) != self._count:
            self._count, self._others = count, 0
        prefix = f"ds_peft_patch/early/{self._count}/{self._others}"
        return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
