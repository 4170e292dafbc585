"""Time, traffic and memory of one call on every rank."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.weights.streams import accelerator
from ds_peft_patch.wrapping import wrapped


def compute_device() -> torch.device:
    return torch.device(accelerator().current_device_name())


def _size(tensors: Any) -> int:
    return tensors.nbytes if isinstance(tensors, torch.Tensor) else sum(map(_size, tensors))


def _others_parts(group: Any, output: Any, *_: Any) -> float:
    return _size(output) * (group.size() - 1) / group.size()


# Bytes that a rank must receive, by method of the process group or of the side channel.
_RECEIVED: dict[str, Callable[..., float]] = {
    **dict.fromkeys(["allgather", "_allgather_base", "all_gather_single"], _others_parts),
    **dict.fromkeys(["_reduce_scatter_base", "reduce_scatter_single"], lambda g, _, full, *__: _others_parts(g, full)),
    "alltoall_base": _others_parts,
    "allreduce": lambda group, tensors, *_: 2 * _others_parts(group, tensors),
    "broadcast": lambda group, tensors, options: _size(tensors) * (group.rank() != options.rootRank),
    "deliver": lambda transport, _, tables, __: _size(tables) * (transport.size - 1) / transport.size,
    **dict.fromkeys(["barrier", "exchange", "share"], lambda *_: 0),
}


def worst(value: float) -> float:
    """The largest value on any rank."""
    tensor = torch.tensor(float(value), dtype=torch.float64, device=compute_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def seconds(call: Callable[[], Any]) -> float:
    gc.collect()
    dist.barrier()
    accelerator().synchronize()
    start = time.perf_counter()
    call()
    accelerator().synchronize()
    return worst(time.perf_counter() - start)


def costs(call: Callable[[], Any]) -> dict[str, float]:
    """Collectives on the data group, exchanges on the side channel, bytes received, and peak extra memory."""
    counts = {"collectives": 0.0, "exchanges": 0.0, "bytes": 0.0}
    with _peak_memory(counts), contextlib.ExitStack() as stack:
        for owner, counter in ((dist.ProcessGroup, "collectives"), (Transport, "exchanges")):
            for method in _RECEIVED.keys() & set(dir(owner)):

                def count(original: Any, *args: Any, _key: tuple[str, str] = (counter, method), **kwargs: Any) -> Any:
                    counts[_key[0]] += 1
                    counts["bytes"] += _RECEIVED[_key[1]](*args)
                    return original(*args, **kwargs)

                stack.enter_context(wrapped(owner, method, count))
        call()
    others = worst(counts["memory"] if dist.get_rank() else 0)
    return {name: worst(value) for name, value in counts.items()} | {"memory_off_rank_0": others}


@contextlib.contextmanager
def _peak_memory(counts: dict[str, float]) -> Iterator[None]:
    gc.collect()
    if compute_device().type != "cpu":
        accelerator().reset_peak_memory_stats()
        before = accelerator().memory_allocated()
        yield
        counts["memory"] = accelerator().max_memory_allocated() - before
        return
    trim, done = ctypes.CDLL(None).malloc_trim, threading.Event()

    def keep_trimming() -> None:  # glibc keeps freed memory, which would count as in use.
        while not done.wait(0.002):
            trim(0)

    trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    threading.Thread(target=keep_trimming, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    counts["memory"] = _resident("VmHWM") - before


def _resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024
