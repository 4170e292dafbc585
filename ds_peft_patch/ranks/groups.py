"""Opening a channel for a process group, and closing all of them at the end of the job."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import sys
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ds_peft_patch import activity
from ds_peft_patch.patching import ledger
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.rendezvous import CannotConnect
from ds_peft_patch.ranks.rounds import Server
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.runtime import runtime
from ds_peft_patch.wrapping import Call, wrapped


def channel_for(group: dist.ProcessGroup, server: Callable[[Channel], Server]) -> Channel:
    """The first call for a set of ranks waits for all of them."""
    if channel := runtime.channels_by_group.get(group):
        return channel
    ranks = tuple(dist.get_process_group_ranks(group))
    if ranks not in runtime.channels:
        transport = _connect(ranks, timeout_of(group)) if len(ranks) > 1 else None
        runtime.channels[ranks] = Channel(ranks, ranks.index(dist.get_rank()), group, transport, server)
        if runtime.serving:
            _start_serving()
    runtime.channels_by_group[group] = runtime.channels[ranks]
    return runtime.channels[ranks]


def open_channel(group: dist.ProcessGroup | None) -> Channel | None:
    """The one for these ranks, if they have connected."""
    return runtime.channels.get(tuple(dist.get_process_group_ranks(group))) if group and runtime.channels else None


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """Have every channel answer for this rank while it is elsewhere, and stay at the exit for ranks that need it."""
    if any(channel.group not in dist.distributed_c10d._world.pg_group_ranks for channel in runtime.channels.values()):
        runtime.end_job(failed=True)  # The groups were destroyed while the plugin was disabled.
    runtime.serving = True
    _start_serving()
    try:
        with wrapped(sys, "exit", _note_exit):
            yield
    finally:
        runtime.stop_serving()


def any_in_lockstep() -> bool:
    return any(channel.in_lockstep for channel in runtime.channels.values())


def destroy(call: Call[None], group: dist.ProcessGroup | None) -> None:
    if group is None or group is dist.group.WORLD:
        _end_job()
    call()


def _note_exit(original: Callable[[object], None], status: object = None, /) -> None:
    """A rank that exits with an error must not stay to serve."""
    runtime.exit_failed = bool(status)
    original(status)


def _start_serving() -> None:
    for channel in runtime.channels.values():
        channel.start_responder()
    if runtime.channels and not runtime.exit_hook:
        # Unlike atexit, this also runs in multiprocessing's children, and never in a forked data loader.
        runtime.exit_hook = multiprocessing.util.Finalize(None, _end_job, exitpriority=100)


def _end_job() -> None:
    activity.summarize()
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    raising = error is not None and not (isinstance(error, SystemExit) and not error.code)
    runtime.end_job(failed=runtime.exit_failed or raising or not dist.is_initialized())


def timeout_of(group: dist.ProcessGroup) -> float:
    """A job that has told torch to wait for hours must not be stopped by us after half of one."""
    with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend has options.
        return max(group._get_backend(device).options._timeout.total_seconds() for device in group._device_types)
    return 0


def _connect(ranks: tuple[int, ...], timeout: float) -> Transport | None:
    try:
        return Transport(ranks, timeout)
    except CannotConnect as error:
        ledger.lose_side_channel(
            f"the ranks cannot connect to each other ({error}; GLOO_SOCKET_IFNAME chooses the interface)"
        )
        return None
