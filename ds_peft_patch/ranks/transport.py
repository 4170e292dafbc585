"""The side channel: our own connections between the ranks, beside DeepSpeed's process group."""

from __future__ import annotations

import contextlib
import json
import struct
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch import settings
from ds_peft_patch.errors import PeerError, describe
from ds_peft_patch.ranks import rendezvous, signals
from ds_peft_patch.ranks.gossip import ROLL_CALL, Gossip
from ds_peft_patch.ranks.links import Idle
from ds_peft_patch.ranks.protocol import Post
from ds_peft_patch.ranks.threads import names_of, whereabouts

TICK = 0.2  # seconds between looks around while waiting
_STUCK = 10.0  # seconds after which a signal's handler runs even in the middle of a round
_POST = struct.Struct(f"<{len(Post._fields)}q")
_LENGTH = struct.Struct("<q")


class Transport:
    """Only numbers, JSON and raw tensor bytes travel over it. Nothing is unpickled."""

    def __init__(self, ranks: tuple[int, ...], group_timeout: float) -> None:
        """Raises `rendezvous.CannotConnect`."""
        self.ranks, self.rank, self.size = ranks, ranks.index(dist.get_rank()), len(ranks)
        self._group_timeout = group_timeout
        self._broken = ""  # why no further round can be played
        self.links = rendezvous.connect(ranks, patience_to_connect(group_timeout))
        self.gossip = Gossip(self.links)

    def timeout(self) -> float:
        return settings.timeout(max(self._group_timeout, settings.DEFAULT_TIMEOUT))

    @contextlib.contextmanager
    def in_round(self) -> Iterator[None]:
        """A round that breaks off leaves this rank's exchanges out of step with the others' for good."""
        if self._broken:
            raise RuntimeError(self._broken)
        try:
            yield
        except BaseException as error:
            self._give_up(error)
            raise

    def exchange(
        self, post: Post, on_tick: Callable[[], None], first_tick: float, meanwhile: Callable[[], object] | None = None
    ) -> list[Post]:
        data = self._all_gather(_POST.pack(*post), self._idling(on_tick, first_tick), meanwhile=meanwhile)
        posts = list(map(Post._make, _POST.iter_unpack(data)))
        return posts[-self.rank :] + posts[: -self.rank]

    def share(self, value: object) -> list[Any]:
        """Every rank's JSON value."""
        data = self._all_gather(json.dumps(value, separators=(",", ":")).encode() + b"\n", self._idling(), lines=True)
        values = list(map(json.loads, data.splitlines()))
        return values[-self.rank :] + values[: -self.rank]

    def deliver(self, own: Sequence[Tensor], tables: Sequence[Tensor], readers: Collection[int]) -> None:
        """Send this rank's rows straight to each reader. A reader fills the other ranks' rows of its `tables`."""
        for distance in range(1, self.size):
            outgoing = own if (self.rank - distance) % self.size in readers else []
            incoming = [table[(self.rank + distance) % self.size] for table in tables]
            if outgoing or incoming:
                self.links.shift(distance, map(_bytes, outgoing), map(_bytes, incoming), self._idling())

    def wait(self, work: dist.Work) -> None:
        """Finish a gloo collective, or raise once a rank is known to be lost."""
        idle = self._idling()
        while True:
            pause = timedelta(seconds=max(idle(), 0.001))
            try:
                work.wait(pause)  # On a time-out this raises and leaves it running.
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return

    def lost_peers(self, what: str, cause: BaseException) -> PeerError:
        """After a failed transfer: tell the others, and find out who is gone."""
        self._give_up(cause)
        serial, deadline = self.gossip.call_roll(), time.monotonic() + ROLL_CALL
        while (silent := set(range(self.size)) - set(self.gossip.answers(serial))) and time.monotonic() < deadline:
            time.sleep(TICK / 4)
        who = (
            f"{self.names(sorted(silent))} died or exited, or is frozen or cut off," if silent else "a transfer failed"
        )
        return PeerError(
            f"{who} while {self.names([self.rank])} was {what} ({whereabouts()[1]}): {cause}\n"
            "Look for the first error in the other ranks' logs, or for an out-of-memory kill, and restart the job."
        )

    def names(self, members: Sequence[int]) -> str:
        return names_of(self.ranks, members)

    def close(self) -> None:
        self.gossip.close()
        self.links.close()

    def _give_up(self, cause: BaseException) -> None:
        self._broken = self._broken or describe(cause)
        self.gossip.tell("lost", True)

    def _all_gather(
        self, data: bytes, idle: Idle, *, lines: bool = False, meanwhile: Callable[[], object] | None = None
    ) -> bytes:
        """Bruck's: each step doubles what a rank has. Gives this rank's item, the next rank's, and so on round."""
        width, header = len(data), bytearray(_LENGTH.size)

        def outgoing(part: bytes, distance: int) -> Iterator[memoryview]:
            yield memoryview(_LENGTH.pack(len(part)) + part)
            if meanwhile and distance == 1:
                meanwhile()

        def incoming(received: bytearray) -> Iterator[memoryview]:
            yield memoryview(header)
            received += bytes(_LENGTH.unpack(header)[0])
            yield memoryview(received)

        for distance in self.links.distances:
            count, received = min(distance, self.size - distance), bytearray()
            part = b"".join(data.splitlines(keepends=True)[:count]) if lines else data[: count * width]
            self.links.shift(distance, outgoing(part, distance), incoming(received), idle)
            data += received
        return data

    def _idling(self, on_tick: Callable[[], None] | None = None, first_tick: float = TICK) -> Idle:
        began = time.monotonic()
        due = began + first_tick

        def idle() -> float:
            nonlocal due
            if (now := time.monotonic()) < due:
                return due - now
            if self.gossip.lost and now - began >= TICK:
                raise RuntimeError("another rank has given up")
            # A rank that is only late answers through its responder, a tick or two after the ping.
            if now - began > self.timeout() + 5 * TICK:
                raise RuntimeError("no answer within DS_PEFT_PATCH_TIMEOUT")
            if on_tick:
                on_tick()
            signals.run_pending(older_than=_STUCK)
            due = time.monotonic() + TICK
            return TICK

        return idle


def timeout_of(group: dist.ProcessGroup) -> float:
    """A job that has told torch to wait for hours must not be stopped by us after half of one."""
    with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend has options.
        return max(group._get_backend(device).options._timeout.total_seconds() for device in group._device_types)
    return 0


def patience_to_connect(group_timeout: float) -> float:
    """Without the plugin the rank would be in a collective, and would give up after the group's timeout."""
    return min(settings.timeout(group_timeout or settings.DEFAULT_TIMEOUT), 86400)


def _bytes(row: Tensor) -> memoryview:
    return memoryview(row.view(torch.uint8).numpy())
