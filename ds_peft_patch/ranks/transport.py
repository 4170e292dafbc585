"""The side group, a gloo group of our own between the ranks, and a corner of torch.distributed's store."""

from __future__ import annotations

import contextlib
import json
import struct
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ds_peft_patch import settings
from ds_peft_patch.errors import PeerError, RankMismatchError, warn_once
from ds_peft_patch.ranks.protocol import Post
from ds_peft_patch.ranks.stacks import describe_main_thread

TICK = 0.2  # seconds between looks at the store while waiting
_CONNECT = 60  # seconds for gloo to connect
_SUSPICION = 30.0  # seconds after which a rank that has not come may be running without the plugin
_ROLL_CALL = 1.5  # seconds in which a living rank answers
_POST = struct.Struct(f"<{len(Post._fields)}q")
_LENGTH = struct.Struct("<q")
_FIRST_FRAME = 512


class Transport:
    """Only numbers, JSON and raw tensor bytes travel over it. Nothing is unpickled."""

    def __init__(self, store: dist.Store, ranks: tuple[int, ...]) -> None:
        """Connect. Leaves `group` None, on all ranks alike, if gloo cannot reach one of them."""
        self.ranks, self.rank, self.size = ranks, ranks.index(dist.get_rank()), len(ranks)
        self.store = store
        self.failure = ""
        self._await_everyone("arrived", min(settings.timeout(), 86400))
        store.multi_set(["knock", "lost"], ["-1", ""])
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
        deadline, pause = time.monotonic() + max(settings.timeout(), 60), first_tick
        while True:
            try:
                work.wait(timedelta(seconds=max(pause, 0.001)))  # On a time-out this raises and leaves it running.
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            if self.store.get("lost") or time.monotonic() > deadline:
                raise RuntimeError("a rank does not answer")
            if on_tick:
                on_tick()
            pause = TICK

    def answer_roll_call(self) -> None:
        self.store.multi_set([f"alive/{self.rank}", "lost"], ["1", "1"])

    def lost_peers(self, what: str, cause: BaseException) -> PeerError:
        """After a failed transfer: find out who is gone."""
        silent = list(range(self.size))
        try:
            self.answer_roll_call()
            deadline = time.monotonic() + _ROLL_CALL
            while silent and time.monotonic() < deadline:
                time.sleep(0.05)
                silent = [rank for rank in silent if not self.store.check([f"alive/{rank}"])]
            who = f"{self.names(silent)} died or exited" if silent else f"a transfer failed ({cause})"
        except RuntimeError:
            who = "rank 0 died or exited, and the rendezvous store with it,"
        return PeerError(
            f"{who} while {self.names([self.rank])} was {what} ({describe_main_thread()[1]}).\n"
            "Look for the first error in the other ranks' logs, or for an out-of-memory kill, and restart the job."
        )

    def names(self, members: Sequence[int]) -> str:
        return ("rank " if len(members) == 1 else "ranks ") + ", ".join(str(self.ranks[rank]) for rank in members)

    def _all_gather(self, data: bytes, on_tick: Callable[[], None] | None = None, first: float = TICK) -> list[bytes]:
        # frombuffer, because zero.Init redirects torch's usual constructors to the GPU.
        received = bytearray(len(data) * self.size)
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (received, bytearray(data))]
        self.wait(self.group._allgather_base(*tensors), on_tick, first)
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
                f"{self.names([self.rank])} ({describe_main_thread()[1]}) has waited {until:g} s for "
                f"{self.names(late)}.\nImport ds_peft_patch on every rank, before the model is built."
            )

        # A rank without the plugin cannot be told from a slow one, so this is no error until the time is up.
        early = min(_SUSPICION, patience / 2)
        if text := complaint(0, early):
            warn_once(f"{text} A rank that is only slow does no harm.")
            if text := complaint(early, patience):
                self.store.delete_key(keys[self.rank])
                raise RankMismatchError(text)
