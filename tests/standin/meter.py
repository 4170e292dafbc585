"""What the device has been made to do, in this process."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from standin import device


@dataclass
class Usage:
    syncs: Counter = field(default_factory=Counter)  # times that the host waited, by cause and line
    collectives: Counter = field(default_factory=Counter)  # by name
    bytes: Counter = field(default_factory=Counter)  # "to host", "to device", "in collectives"
    hazards: Counter = field(default_factory=Counter)
    kernels: int = 0
    peak: int = 0  # bytes of device memory


def _under(prefix, counts):
    return Counter({key.removeprefix(prefix): count for key, count in counts.items() if key.startswith(prefix)})


def hazards():
    """All so far: races between streams, early reuse of memory, unlike collectives, use of another rank's device."""
    device.native.check_uploads()
    return _under("hazard ", device.native.counts())


@contextlib.contextmanager
def measure():
    """Yields a `Usage`, which is filled in when the block ends."""
    usage, before = Usage(), Counter(device.native.counts())
    device.reset_peak_memory_stats()
    try:
        yield usage
    finally:
        counts = Counter(device.native.counts()) - before
        usage.syncs, usage.collectives = _under("sync ", counts), _under("collective ", counts)
        usage.bytes, usage.hazards = _under("bytes ", counts), _under("hazard ", counts)
        usage.kernels, usage.peak = counts["kernels"], device.max_memory_allocated()


@contextlib.contextmanager
def capacity(size):
    """Inside, an allocation that brings the total above `size` bytes raises `torch.OutOfMemoryError`."""
    before = device.native.set_capacity(size)
    try:
        yield
    finally:
        device.native.set_capacity(before)
