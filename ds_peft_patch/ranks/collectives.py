"""What a rank does around torch.distributed's own calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch.distributed import ProcessGroup, Work, distributed_c10d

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
def intercepted() -> Iterator[None]:
    with ExitStack() as stack:
        for methods, wrapper in ((_COLLECTIVES, _serve_first), (_POINT_TO_POINT, _uncounted)):
            for method in methods:
                if hasattr(ProcessGroup, method):
                    stack.enter_context(wrapped(ProcessGroup, method, wrapper))
        yield


def _serve_first(original: Callable[..., Work], group: ProcessGroup, *args: object, **kwargs: object) -> Work:
    """Serve the other ranks before a collective that blocks."""
    if (channel := runtime.channels_by_group.get(group)) and (channel.in_lockstep or channel.peers_may_read):
        caller = sys._getframe(2)  # Only newer releases of torch say so in the collective's options.
        if caller.f_globals is vars(distributed_c10d) and not caller.f_locals.get("async_op"):
            channel.before_collective()
    return original(group, *args, **kwargs)


def _uncounted(original: Callable[..., Work], group: ProcessGroup, *args: object, **kwargs: object) -> Work:
    """Run a send or receive without letting it count as a collective."""
    counters = [channel.counter for channel in runtime.channels.values() if channel.counter.covers(group)]
    readings = [counter.read() for counter in counters]
    try:
        return original(group, *args, **kwargs)
    finally:
        for counter, reading in zip(counters, readings, strict=True):
            counter.point_to_point += counter.read() - reading
