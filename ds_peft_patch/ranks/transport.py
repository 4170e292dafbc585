"""The side group, a gloo group of our own between the ranks, and a corner of torch.distributed's store."""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ds_peft_patch import settings
from ds_peft_patch.errors import PeerError, RankMismatchError, describe, warn_once
from ds_peft_patch.ranks import signals
from ds_peft_patch.ranks.board import ROLL_CALL, Board
from ds_peft_patch.ranks.protocol import Post
from ds_peft_patch.ranks.stacks import whereabouts

TICK = 0.2  # seconds between knocks while waiting
_CONNECT = 60  # seconds for gloo to connect
_SUSPICION = 30.0  # seconds after which a rank that has not come may be running without the plugin
_STUCK = 10.0  # seconds after which a signal's handler runs even in the middle of a round
_POST = struct.Struct(f"<{len(Post._fields)}q")
_LENGTH = struct.Struct("<q")
_FIRST_FRAME = 512


class Transport:
    """Only numbers, JSON and raw tensor bytes travel over it. Nothing is unpickled."""

    def __init__(self, store: dist.Store, ranks: tuple[int, ...], group_timeout: float) -> None:
        """Connect. Leaves `group` None, on all ranks alike, if gloo cannot reach one of them."""
        self.ranks, self.rank, self.size = ranks, ranks.index(dist.get_rank()), len(ranks)
        self.store = store
        self.failure = ""
        self._group_timeout = group_timeout
        self._broken = ""  # why no further round can be played
        self._await_everyone("arrived", min(self.timeout(), 86400))
        self.board = Board(store, self.rank, self.size)
        self.group: dist.ProcessGroupGloo = None
        try:
            # Made directly, so that torch's own numbering of groups is the same as without the plugin.
            group = dist.ProcessGroupGloo(
                dist.PrefixStore("gloo", store), self.rank, self.size, timedelta(seconds=_CONNECT)
            )
            group._set_default_timeout(timedelta(days=365))  # `wait` keeps the time.
        except RuntimeError as error:
            store.set("failure", f"rank {dist.get_rank()}: {error}")
        self._await_everyone("connected", 2 * _CONNECT)
        if store.check(["failure"]):
            self.failure = store.get("failure").decode()
        else:
            self.group = group

    def timeout(self) -> float:
        return settings.timeout(at_least=self._group_timeout)

    @contextlib.contextmanager
    def in_round(self) -> Iterator[None]:
        """A round that breaks off leaves this rank's exchanges out of step with the others' for good."""
        if self._broken:
            raise RuntimeError(self._broken)
        try:
            yield
        except BaseException as error:
            self._broken = describe(error)
            self.board.submit(lambda: self.store.add("lost", 1))
            raise

    def exchange(self, post: Post, on_tick: Callable[[], None], first_tick: float) -> list[Post]:
        return [Post(*_POST.unpack(data)) for data in self._all_gather(_POST.pack(*post), on_tick, first_tick)]

    def share(self, value: object) -> list[Any]:
        """Every rank's JSON value. Short ones take one collective."""
        text = json.dumps(value, separators=(",", ":")).encode()
        frames = self._all_gather(_LENGTH.pack(len(text)) + text[:_FIRST_FRAME].ljust(_FIRST_FRAME))
        longest = max(_LENGTH.unpack_from(frame)[0] for frame in frames)
        if longest <= _FIRST_FRAME:
            return [json.loads(frame[_LENGTH.size :]) for frame in frames]
        return [json.loads(frame) for frame in self._all_gather(text.ljust(longest))]

    def wait(self, work: dist.Work, on_tick: Callable[[], None] | None = None, first_tick: float = TICK) -> None:
        """Finish a gloo collective, or raise once a rank is known to be lost."""
        began, pause = time.monotonic(), first_tick
        while True:
            try:
                work.wait(timedelta(seconds=max(pause, 0.001)))  # On a time-out this raises and leaves it running.
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            if self.board.lost:
                raise RuntimeError("another rank has given up")
            # A rank that is only late answers through its responder, a tick or two after the knock.
            if time.monotonic() - began > self.timeout() + 5 * TICK:
                raise RuntimeError("no answer within DS_PEFT_PATCH_TIMEOUT")
            if on_tick:
                on_tick()
            signals.run_pending(older_than=_STUCK)
            pause = TICK

    def lost_peers(self, what: str, cause: BaseException) -> PeerError:
        """After a failed transfer: tell the others, and find out who is gone."""

        def call_roll() -> list[int]:
            self.store.add("lost", 1)
            return sorted(set(range(self.size)) - set(self.board.call_roll()))

        self._broken = self._broken or describe(cause)
        try:
            silent = self.board.submit(call_roll).result(2 * ROLL_CALL)
            who = f"{self.names(silent)} died or exited, or is frozen," if silent else "a transfer failed"
        except (RuntimeError, concurrent.futures.TimeoutError):
            who = "rank 0 died or exited, or is frozen, and the rendezvous store with it,"
        return PeerError(
            f"{who} while {self.names([self.rank])} was {what} ({whereabouts()[1]}): {cause}\n"
            "Look for the first error in the other ranks' logs, or for an out-of-memory kill, and restart the job."
        )

    def names(self, members: Sequence[int]) -> str:
        return ("rank " if len(members) == 1 else "ranks ") + ", ".join(str(self.ranks[rank]) for rank in members)

    def _all_gather(self, data: bytes, on_tick: Callable[[], None] | None = None, first: float = TICK) -> list[bytes]:
        # frombuffer, because zero.Init redirects torch's usual constructors to the GPU.
        received = bytearray(len(data) * self.size)
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (received, bytearray(data * self.size))]
        # One hop to each rank, where gloo's all-gather passes the messages round a ring.
        self.wait(self.group.alltoall_base(*tensors, [], []), on_tick, first)
        return [bytes(received[start : start + len(data)]) for start in range(0, len(received), len(data))]

    def _await_everyone(self, stage: str, patience: float) -> None:
        keys = [f"{stage}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], "1")

        def complaint(since: float, until: float) -> str:
            with contextlib.suppress(RuntimeError):
                self.store.wait(keys, timedelta(seconds=until - since))
            if not (late := [rank for rank, key in enumerate(keys) if not self.store.check([key])]):
                return ""
            return (
                f"{self.names([self.rank])} ({whereabouts()[1]}) has waited {until:g} s for "
                f"{self.names(late)}.\nImport ds_peft_patch on every rank, before the model is built."
            )

        # A rank without the plugin cannot be told from a slow one, so this is no error until the time is up.
        early = min(_SUSPICION, patience / 2)
        if text := complaint(0, early):
            warn_once(f"{text} A rank that is only slow does no harm.")
            if text := complaint(early, patience):
                self.store.delete_key(keys[self.rank])
                raise RankMismatchError(text)
