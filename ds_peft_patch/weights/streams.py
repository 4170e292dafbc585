"""The accelerator. There the host only queues work on streams, so our reads and writes of shards need ordering."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from ds_peft_patch.ranks.counter import Counts, is_reached
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.weights.state import Weights

if TYPE_CHECKING:
    from deepspeed.accelerator import DeepSpeedAccelerator
    from torch import Event, Stream, device

    from ds_peft_patch.ranks.channel import Channel


def accelerator() -> DeepSpeedAccelerator:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def make_current(rank_device: device) -> None:
    """For DeepSpeed's code, which uses the thread's current device. A new thread starts on the first of the host."""
    if rank_device.type != "cpu":
        accelerator().set_device(rank_device.index)


class Streams:
    def __init__(self, rank_device: device) -> None:
        self._device = rank_device
        self._theirs: list[Stream] = [self.current()]
        self._gathering: list[Stream] = []
        self._own = self._draw()
        # Writes that may not have run yet, each with the collectives that it is queued behind.
        self._writes: list[tuple[dict[Channel, Counts], Event]] = []
        # By stream, the last read of shards that may not have run yet. Those of shards on the host are kept apart.
        self._reads: dict[Stream, Event] = {}
        self._uploads: dict[Stream, Event] = {}

    def current(self) -> Stream:
        return accelerator().current_stream(self._device)

    def add_deepspeeds(self, gathering: Stream | None, others: Iterable[Stream | None] = ()) -> None:
        self._gathering += [gathering] if gathering and gathering not in self._gathering else []
        self._theirs += [stream for stream in (gathering, *others) if stream]
        if self._own in self._theirs:
            self._own = self._draw()

    def note_read(self, *, from_host: bool) -> Event:
        """Call after queuing copies of shards. Pinned memory is read only when the stream gets that far."""
        (self._uploads if from_host else self._reads)[self.current()] = event = self._mark()
        return event

    def await_reads(self) -> None:
        """Call before changing shards."""
        while self._reads:
            self.current().wait_event(self._reads.popitem()[1])
        while self._uploads:
            self._uploads.popitem()[1].synchronize()

    def note_write(self) -> None:
        event = self._mark()
        counts = {channel: channel.counter.position().needed for channel in Peers.current.channels.values()}
        self._writes = [*(old for old in self._writes if old[0] != counts and not old[1].query()), (counts, event)]
        for stream in self._gathering:  # DeepSpeed's next gather would not wait for it.
            stream.wait_event(event)

    @contextmanager
    def beside(self, channel: Channel, entered: Counts) -> Iterator[None]:
        """Read shards for a rank that has entered these collectives. The compute stream, and any write on it, may
        be queued behind a later one, which waits for that very rank.

        The block may only copy to the host. The first launch of a kernel loads it, which waits for all streams.
        """
        make_current(self._device)  # Leaving a stream's context goes back to the current device, and would start it.
        for counts, event in self._writes:
            if is_reached(counts.get(channel, {}), entered):
                self._own.wait_event(event)
        self._own.synchronize()  # An offloaded shard is read by the host.
        with accelerator().stream(self._own):
            yield

    def _mark(self) -> Event:
        (event := accelerator().Event()).record(self.current())
        return event

    def _draw(self) -> Stream:
        """torch hands out 32 pooled streams in turn, so one more might be NCCL's. Those are of normal priority."""
        drawn = (accelerator().Stream(self._device, priority=-1) for _ in range(32))
        return next(stream for stream in drawn if stream not in self._theirs)


def start(rank_device: device) -> Streams | None:
    """None on a CPU."""
    if not Weights.current.streams and not accelerator().is_synchronized_device():
        Weights.current.streams = Streams(rank_device)
    return Weights.current.streams


@contextmanager
def changing_shards() -> Iterator[None]:
    """The block waits for copies that still read shards, and later readers wait for it."""
    if known := Weights.current.streams:
        known.await_reads()
    try:
        yield
    finally:
        if known := Weights.current.streams:
            known.note_write()


def beside_compute(channel: Channel, entered: Counts) -> AbstractContextManager[None]:
    """As `Streams.beside`."""
    return known.beside(channel, entered) if (known := Weights.current.streams) else nullcontext()


@contextmanager
def branching(stream: Stream | None) -> Iterator[None]:
    """Queue work on `stream`, after all that the compute stream has been given."""
    if stream is None:
        yield
        return
    stream.wait_stream(accelerator().current_stream(stream.device))
    with accelerator().stream(stream):
        yield


def join(stream: Stream | None) -> None:
    """Have the compute stream wait for all that `stream` has been given."""
    if stream is not None:
        accelerator().current_stream(stream.device).wait_stream(stream)
