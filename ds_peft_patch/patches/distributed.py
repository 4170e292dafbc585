"""Patches that let a rank serve the others while it waits in torch.distributed or is about to exit."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ds_peft_patch import ranks
from ds_peft_patch.patches.common import Original
from ds_peft_patch.patching import installer, patch, wrapped

# Methods of ProcessGroup, where every alias of every dist.* function ends up. Their names vary with torch's version.
_COLLECTIVES = (
    "allgather", "_allgather_base", "all_gather_single", "allreduce", "alltoall", "alltoall_base", "all_to_all_single",
    "barrier", "broadcast", "gather", "reduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "scatter",
)  # fmt: skip
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "monitored_barrier")


def _serve_first(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    options = kwargs.get("opts", args[-1] if args else None)
    if getattr(options, "asyncOp", True) is False:
        ranks.channels.before_collective(group)
    return original(group, *args, **kwargs)


def _uncounted(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    return ranks.channels.point_to_point(group, lambda: original(group, *args, **kwargs))


def _note_failure(original: Original, status: Any = None, /) -> Any:
    """A rank that exits with an error must not stay to serve."""
    ranks.channels.exit_failed = bool(status)
    return original(status)


@installer("serve_peers", "deepspeed")
def serve_before_collectives(_: Any) -> Iterator[None]:
    group = sys.modules["torch.distributed"].ProcessGroup
    with ExitStack() as stack:
        for names, wrapper in ((_COLLECTIVES, _serve_first), (_POINT_TO_POINT, _uncounted)):
            for name in filter(lambda name: hasattr(group, name), names):
                stack.enter_context(wrapped(group, name, wrapper))
        stack.enter_context(wrapped(sys, "exit", _note_failure))
        yield


@patch("serve_peers", "torch", "distributed.destroy_process_group", aliases=True)
def stay_to_serve(original: Original, group: Any = None) -> None:
    if group is None or group is sys.modules["torch.distributed"].group.WORLD:
        ranks.channels.leave()
    original(group)
