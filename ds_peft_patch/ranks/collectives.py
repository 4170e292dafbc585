"""What a rank does around torch.distributed's own calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch.distributed as dist
from torch.distributed import ProcessGroup, Work, distributed_c10d

from ds_peft_patch.ranks import early, stacks
from ds_peft_patch.ranks.counter import CollectiveCounter
from ds_peft_patch.runtime import runtime
from ds_peft_patch.wrapping import wrapped

# Methods of ProcessGroup, where every alias of every dist.* function ends up. Their names vary with torch's version.
_COLLECTIVES = (
    "allgather", "_allgather_base", "all_gather_single", "allreduce", "alltoall", "alltoall_base", "all_to_all_single",
    "barrier", "broadcast", "gather", "reduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "scatter",
)  # fmt: skip
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "monitored_barrier")


@contextmanager
def intercepted(may_be_awaited: Callable[[], bool]) -> Iterator[None]:
    """`may_be_awaited` says whether another rank could be in `early.all_come`."""
    with ExitStack() as stack:
        for methods, wrapper in (
            (_COLLECTIVES, functools.partial(_serve_first, may_be_awaited)),
            (_POINT_TO_POINT, _uncounted),
        ):
            for method in methods:
                if hasattr(ProcessGroup, method):
                    stack.enter_context(wrapped(ProcessGroup, method, wrapper))
        stack.enter_context(
            wrapped(distributed_c10d, "_new_group_with_tag", functools.partial(_counted, may_be_awaited))
        )
        yield


def _counted(
    may_be_awaited: Callable[[], bool], original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """`new_group` waits for all ranks as a collective does, and no backend counts it."""
    if not kwargs.get("use_local_synchronization") and dist.is_initialized():
        if not runtime.channels:
            early.before_collective(dist.group.WORLD, tell=may_be_awaited())
        for channel in runtime.channels.values():
            channel.counter.new_groups += 1
    return original(*args, **kwargs)


def _serve_first(
    may_be_awaited: Callable[[], bool],
    original: Callable[..., Work],
    group: ProcessGroup,
    *args: object,
    **kwargs: object,
) -> Work:
    """Count a collective, and serve the other ranks before one that blocks."""
    if not runtime.channels and dist.is_initialized():
        early.before_collective(group, tell=may_be_awaited())
    if not (counter := _counter_of(group)):
        return original(group, *args, **kwargs)
    caller = sys._getframe(2)  # Only newer releases of torch say so in the collective's options.
    blocking = caller.f_globals is vars(distributed_c10d) and not caller.f_locals.get("async_op")
    blocking = blocking and not stacks.is_bystander()
    if blocking and (channel := runtime.channels_by_group.get(group)):
        channel.before_collective()
    with counter.collective(group, blocking=blocking):
        return original(group, *args, **kwargs)


def _uncounted(original: Callable[..., Work], group: ProcessGroup, *args: object, **kwargs: object) -> Work:
    """Run a send or receive without letting it count as a collective."""
    with counter.point_to_point(group) if (counter := _counter_of(group)) else nullcontext():
        return original(group, *args, **kwargs)


def _counter_of(group: ProcessGroup) -> CollectiveCounter | None:
    return next((channel.counter for channel in runtime.channels.values() if channel.counter.covers(group)), None)
