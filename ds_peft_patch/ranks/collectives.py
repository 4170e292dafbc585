"""What a rank does around torch.distributed's own calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work, distributed_c10d
from torch.utils._pytree import tree_leaves

from ds_peft_patch.patches import CORE
from ds_peft_patch.ranks import threads
from ds_peft_patch.ranks.counter import CollectiveCounter, point_to_point
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.wrapping import Call, wrapped

# Methods of ProcessGroup, where every alias of every dist.* function ends up. Their names vary with torch's version.
_COLLECTIVES = (
    "allgather", "_allgather_base", "all_gather_single", "allreduce", "alltoall", "alltoall_base", "all_to_all_single",
    "barrier", "broadcast", "gather", "reduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "scatter",
)  # fmt: skip
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "monitored_barrier")


@CORE.installs("torch")
@contextmanager
def _counting() -> Iterator[None]:
    with ExitStack() as stack:
        for methods, wrapper in ((_COLLECTIVES, _serve_first), (_POINT_TO_POINT, _uncounted)):
            for method in methods:
                if hasattr(ProcessGroup, method):
                    stack.enter_context(wrapped(ProcessGroup, method, wrapper))
        stack.enter_context(wrapped(Work, "wait", _wait))
        yield


@CORE.wraps("torch:distributed.distributed_c10d._new_group_with_tag")
def _count_new_group(call: Call[object]) -> object:
    peers = Peers.current
    if not call.get("use_local_synchronization") and dist.is_initialized():
        if not peers.channels:
            peers.early.before_collective(dist.group.WORLD)
        for channel in peers.channels.values():
            channel.counter.note_new_group()
    return call()


@CORE.wraps("torch:distributed.destroy_process_group", aliases=True)
def _end_job_first(call: Call[None], group: ProcessGroup | None) -> None:
    """Stay to serve, as another rank may have yet to save."""
    if group is None or group is dist.group.WORLD:
        Peers.current.at_end()
    call()


def _serve_first(original: Callable[..., Work], group: ProcessGroup, *args: object, **kwargs: object) -> Work:
    """Count a collective, and serve the other ranks before one that blocks."""
    peers, background = Peers.current, threads.is_background_thread()
    if not peers.channels and dist.is_initialized() and not background:
        peers.early.before_collective(group)
    if peers.bytes_moved is not None:
        peers.bytes_moved += max((each.nbytes for each in tree_leaves(args) if isinstance(each, Tensor)), default=0)
    if not (counter := _counter_of(group)):
        return original(group, *args, **kwargs)
    caller = sys._getframe(2)  # Only newer releases of torch say so in the collective's options.
    blocking = caller.f_globals is vars(distributed_c10d) and not caller.f_locals.get("async_op")
    blocking = blocking and not background
    if blocking and (channel := peers.by_group.get(group)):
        channel.before_collective()
    with counter.collective(group, blocking=blocking, background=background) as number:
        work = original(group, *args, **kwargs)
    if work is not None and not blocking:
        peers.unawaited[work] = functools.partial(counter.note_wait, group.group_name, number)
    return work


def _wait(original: Callable[..., bool], work: Work, *args: object, **kwargs: object) -> bool:
    """Only now does an asynchronous collective hold this rank up."""
    if (note := Peers.current.unawaited.pop(work, None)) and not threads.is_background_thread():
        note()
    return original(work, *args, **kwargs)


def _uncounted(original: Callable[..., Work], group: ProcessGroup, *args: object, **kwargs: object) -> Work:
    """Run a send or receive without letting it count as a collective."""
    with point_to_point(group):
        return original(group, *args, **kwargs)


def _counter_of(group: ProcessGroup) -> CollectiveCounter | None:
    channels = Peers.current.channels.values()
    return next((channel.counter for channel in channels if channel.counter.covers(group)), None)
