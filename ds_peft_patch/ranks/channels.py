"""The open channels of this process, from the first partitioned parameter to the exit."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ds_peft_patch.errors import ZeroPatchError, warn_once
from ds_peft_patch.ranks.channel import Channel, Kind, Request, Server
from ds_peft_patch.ranks.link import Link

_by_ranks: dict[tuple[int, ...], Channel] = {}
_by_group: dict[Any, Channel] = {}
_generations: dict[tuple[int, ...], int] = {}  # torchrun's store outlives a process group and its keys
exit_failed = False  # set by sys.exit, whose status an exit handler cannot see


def channel_for(group: Any, server: Server) -> Channel:
    """The first call for a set of ranks waits for all of them."""
    if channel := _by_group.get(group):
        return channel
    ranks = tuple(dist.get_process_group_ranks(group))
    if ranks not in _by_ranks:
        link = _connect(ranks) if len(ranks) > 1 else None
        _by_ranks[ranks] = Channel(ranks, ranks.index(dist.get_rank()), group, link, server)
        # Unlike atexit, this also runs in multiprocessing's children, and never in a forked data loader.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    _by_group[group] = _by_ranks[ranks]
    return _by_group[group]


def any_in_lockstep() -> bool:
    return any(channel.in_lockstep for channel in _by_ranks.values())


def before_collective(group: Any) -> None:
    if channel := _by_group.get(group):
        channel.before_collective()


def point_to_point(group: Any, call: Callable[[], Any]) -> Any:
    """Run a send or receive without letting it count as a collective."""
    odometers = [channel.odometer for channel in _by_ranks.values() if channel.odometer.covers(group)]
    readings = [odometer.read() for odometer in odometers]
    try:
        return call()
    finally:
        for odometer, reading in zip(odometers, readings, strict=True):
            odometer.point_to_point += odometer.read() - reading


@contextlib.contextmanager
def changing_shards() -> Iterator[None]:
    """For DeepSpeed's own writes, which all begin with a collective."""
    with contextlib.ExitStack() as stack:
        for channel in _by_ranks.values():
            stack.enter_context(channel.changing_shards(after_collective=True))
        yield


def leave() -> None:
    """Serve the others until they have finished too, unless this rank is failing. Then close."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    failing = exit_failed or (error is not None and not (isinstance(error, SystemExit) and not error.code))
    for channel in _by_ranks.values():
        if not failing and dist.is_initialized():
            with contextlib.suppress(ZeroPatchError):  # A peer's death is that peer's to report.
                channel.ask(Request(Kind.LEAVE, "finished", key="leave"))
        channel.close()
    _by_ranks.clear()
    _by_group.clear()


def _at_exit() -> None:
    gc.disable()  # A model that went out of scope with main() may be what another rank is about to save.
    try:
        leave()
    finally:
        gc.enable()


def _connect(ranks: tuple[int, ...]) -> Link | None:
    store = dist.distributed_c10d._get_default_store()
    if hasattr(store, "clone"):  # A connection of our own: the shared one is locked while the main thread waits on it.
        store = store.clone()
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    link = Link(dist.PrefixStore(f"ds_peft_patch/{restart}/{_generations.get(ranks, 0)}/{hash(ranks)}", store), ranks)
    _generations[ranks] = _generations.get(ranks, 0) + 1
    if link.group:
        return link
    warn_once(
        f"gloo cannot connect the ranks ({link.failure}). All ranks must now make the same calls, or they hang. "
        "Set GLOO_SOCKET_IFNAME to the interface that NCCL uses."
    )
    return None
