"""Ordering our reads and writes of shards on a GPU, where the host only queues work on streams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights.device import accelerator

if TYPE_CHECKING:
    from torch import Event, Stream

    from ds_peft_patch.ranks.channel import Channel


class Streams:
    def __init__(self) -> None:
        self._device = accelerator().current_device()
        self._theirs: list[Stream] = [accelerator().current_stream()]
        self._gathering: list[Stream] = []
        self._own = self._draw()
        # Writes that may not have run yet, each with the collectives that were queued before it.
        self._writes: list[tuple[dict[Channel, int], Event]] = []

    def add_deepspeeds(self, gathering: Stream | None, others: Iterable[Stream | None] = ()) -> None:
        self._gathering += [gathering] if gathering and gathering not in self._gathering else []
        self._theirs += [stream for stream in (gathering, *others) if stream]
        if self._own in self._theirs:
            self._own = self._draw()

    def note_write(self) -> None:
        (event := accelerator().Event()).record()
        counts = {channel: channel.counter.read() for channel in runtime.channels.values()}
        self._writes = [*(old for old in self._writes if old[0] != counts and not old[1].query()), (counts, event)]
        for stream in self._gathering:  # DeepSpeed's next gather would not wait for it.
            stream.wait_event(event)

    @contextmanager
    def beside(self, channel: Channel, entered: int) -> Iterator[None]:
        """Read shards for a rank that has entered so many collectives. The compute stream, and any write on it, may
        be queued behind a later one, which waits for that very rank."""
        accelerator().set_device(self._device)  # Each thread has a current device of its own.
        for counts, event in self._writes:
            if counts.get(channel, 0) <= entered:
                self._own.wait_event(event)
        self._own.synchronize()  # An offloaded shard is read by the host.
        with accelerator().stream(self._own):
            yield

    def _draw(self) -> Stream:
        """torch hands out 32 pooled streams in turn, so one more might be NCCL's. Those are of normal priority."""
        drawn = (accelerator().Stream(priority=-1) for _ in range(32))
        return next(stream for stream in drawn if stream not in self._theirs)


def in_use() -> Streams | None:
    """None on a CPU."""
    if not runtime.streams and not accelerator().is_synchronized_device():
        runtime.streams = Streams()
    return runtime.streams


def note_write() -> None:
    """Call after changing shards."""
    runtime.generation += 1
    if streams := in_use():
        streams.note_write()


@contextmanager
def beside_compute(channel: Channel, entered: int | None) -> Iterator[None]:
    """As `Streams.beside`. With None, the reading is part of this thread's own work."""
    if entered is None or not runtime.streams:
        yield
    else:
        with runtime.streams.beside(channel, entered):
            yield


@contextmanager
def branching(stream: Stream | None) -> Iterator[None]:
    """Queue work on `stream`, after all that the compute stream has been given."""
    if stream is None:
        yield
        return
    stream.wait_stream(accelerator().current_stream())
    with accelerator().stream(stream):
        yield


def join(stream: Stream | None) -> None:
    if stream is not None:
        accelerator().current_stream().wait_stream(stream)
