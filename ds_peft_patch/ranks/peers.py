"""This rank's channels to the others: opening them, serving on them, and closing them at the end of the job."""

from __future__ import annotations

import atexit
import multiprocessing.util
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch.distributed as dist

from ds_peft_patch.activity import Activity
from ds_peft_patch.patches import SERVE_PEERS
from ds_peft_patch.patching import patcher
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.counter import start_from_zero
from ds_peft_patch.ranks.early import Early
from ds_peft_patch.ranks.rendezvous import CannotConnect
from ds_peft_patch.ranks.rounds import Server
from ds_peft_patch.ranks.transport import Transport, timeout_of
from ds_peft_patch.wrapping import wrapped


class Peers:
    current: ClassVar[Peers]

    def __init__(self) -> None:
        self.channels: dict[tuple[int, ...], Channel] = {}  # by set of ranks
        self.by_group: dict[dist.ProcessGroup, Channel] = {}
        self.early = Early()  # stands in for the channels until there is one
        self.unawaited: weakref.WeakKeyDictionary[dist.Work, Callable[[], None]] = weakref.WeakKeyDictionary()
        self.exit_failed = False  # set by sys.exit, whose status an exit hook cannot see
        self.bytes_moved: int | None = None  # in collectives, while they are being counted
        self._serving = False
        self._exit_hook: multiprocessing.util.Finalize | None = None

    def connect(self, group: dist.ProcessGroup, server: Callable[[Channel], Server]) -> Channel:
        """The first call for a set of ranks waits for all of them."""
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks not in self.channels:
            transport = _transport(ranks, timeout_of(group)) if len(ranks) > 1 else None
            if transport:
                start_from_zero(group)
            self.channels[ranks] = Channel(group, transport, server)
            if self._serving:
                self._start_serving()
        self.by_group[group] = self.channels[ranks]
        return self.channels[ranks]

    def connected(self, group: dist.ProcessGroup | None) -> Channel | None:
        """The channel of these ranks, if they have one."""
        return self.channels.get(tuple(dist.get_process_group_ranks(group))) if group and self.channels else None

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer for this rank while it is elsewhere. Connections outlast this: only all ranks could reopen them."""
        if any(channel.group not in dist.distributed_c10d._world.pg_group_ranks for channel in self.channels.values()):
            self.close(stay=False)  # The groups were destroyed while the plugin was disabled.
        self._serving = True
        self._start_serving()
        try:
            yield
        finally:
            self._serving = False
            for channel in self.channels.values():
                channel.stop_threads()
            if self._exit_hook:
                atexit.unregister(self._exit_hook)
                self._exit_hook.cancel()
                self._exit_hook = None

    def at_end(self) -> None:
        """Of the script, or of its process group. A rank that has failed does not stay."""
        Activity.current.summarize()
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        raising = error is not None and not (isinstance(error, SystemExit) and not error.code)
        self.close(stay=SERVE_PEERS.on and dist.is_initialized() and not (self.exit_failed or raising))

    def close(self, *, stay: bool) -> None:
        """With `stay`, first serve the other ranks until they have finished too."""
        for channel in self.channels.values():
            if stay:
                channel.leave()
            channel.close()
        self.channels, self.by_group, self.early = {}, {}, Early()

    def _start_serving(self) -> None:
        for channel in self.channels.values():
            channel.start_responder()
        if self.channels and not self._exit_hook:
            # Unlike atexit, this also runs in multiprocessing's children, and never in a forked data loader.
            self._exit_hook = multiprocessing.util.Finalize(None, self.at_end, exitpriority=100)
            # It must also come before a destroy_process_group that was given to atexit before we had wrapped it.
            atexit.register(self._exit_hook)


@SERVE_PEERS.installs("torch")
@contextmanager
def _noting_exit_status() -> Iterator[None]:
    def note(original: Callable[[object], None], status: object = None, /) -> None:
        Peers.current.exit_failed = bool(status)
        original(status)

    with wrapped(sys, "exit", note):
        yield


def _transport(ranks: tuple[int, ...], timeout: float) -> Transport | None:
    try:
        return Transport(ranks, timeout)
    except CannotConnect as error:
        patcher.lose_side_channel(
            f"the ranks cannot connect to each other ({error}; GLOO_SOCKET_IFNAME chooses the interface)"
        )
        return None
