"""The stream logic on real ranks and a simulated accelerator, whose streams are queues from pools like torch's."""

import collections
import contextlib
import itertools
import threading
from unittest import mock

import pytest
import tiny
import torch.distributed as dist
from harness import await_file, same
from torch import nn

import ds_peft_patch
from ds_peft_patch.engine.tracking import engine_behind
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import streams, transfer


class Stream:
    def __init__(self):
        self.queue = []  # each entry tells whether it has run

    def wait_event(self, event):
        self.queue += event.before

    def wait_stream(self, other):
        self.queue += other.queue

    def synchronize(self):
        if not all(done() for done in self.queue):
            raise RuntimeError("deadlock")  # Whatever is still queued in these tests waits for the reader.


class Accelerator:
    def __init__(self):
        pools = collections.defaultdict(lambda: itertools.cycle([Stream() for _ in range(32)]))
        self.Stream = lambda priority=0: next(pools[priority])
        self.default, self.nccl, self._thread = Stream(), self.Stream(), threading.local()
        self.is_synchronized_device = self.current_device = self.set_device = lambda *_: 0

    def current_stream(self):
        return getattr(self._thread, "stream", self.default)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        yield
        self._thread.stream = before

    def Event(self):
        event = mock.Mock()
        event.record = lambda: setattr(event, "before", list(self.current_stream().queue))
        event.query = lambda: all(done() for done in event.before)
        return event

    def all_reduce(self):
        """As with NCCL, the host goes on and the compute stream waits."""
        work = dist.all_reduce(tiny.noise(1), async_op=True)
        self.nccl.queue.append(work.is_completed)
        self.default.wait_stream(self.nccl)
        return work


def simulate():
    mock.patch.object(streams, "accelerator", mock.Mock(return_value=(device := Accelerator()))).start()
    runtime.streams = None
    return device


def read_beside_a_collective(job, device, fails, before_reads=lambda: None):
    plain, model = job.module_pair(lambda: nn.Linear(3, 3))
    if job.rank == 1:
        work = device.all_reduce()
        before_reads()
    with pytest.raises(ds_peft_patch.PeerError) if fails and not job.rank else contextlib.nullcontext():
        for _ in range(40 * (job.rank == 0)):
            same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
    (work if job.rank else device.all_reduce()).wait()


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("naive", [False, True])
def test_reads_never_land_on_the_stream_of_a_waiting_collective(job, naive):
    device, beside = simulate(), streams.Streams.beside

    def on_a_new_stream(self, *args):
        self._own = device.Stream()
        return beside(self, *args)

    if naive:
        streams.Streams.beside = on_a_new_stream
    read_beside_a_collective(job, device, fails=naive)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("naive", [False, True])
def test_reads_do_not_wait_for_a_write_behind_that_collective(job, naive):
    device, beside = simulate(), streams.Streams.beside
    if naive:
        streams.Streams.beside = lambda self, channel, _: beside(self, channel, 10**9)
    noted = job.folder / "noted"
    serve = transfer._ShardServer.serve

    def after_the_write(*args):
        await_file(noted)
        return serve(*args)

    transfer._ShardServer.serve = after_the_write
    read_beside_a_collective(job, device, naive, lambda: (streams.note_write(), noted.touch()))


@pytest.mark.zero3(world_size=2)
def test_reads_and_deepspeeds_gathers_wait_for_an_earlier_write(job):
    device = simulate()
    _, model = job.module_pair(lambda: tiny.lora(tiny.llama()))
    runtime.streams.add_deepspeeds(gathering := device.Stream())
    device.default.queue.append(kernel := mock.Mock(return_value=False))
    model.merge_adapter()
    assert kernel in gathering.queue
    (channel,) = runtime.channels.values()
    with pytest.raises(RuntimeError, match="deadlock"), streams.beside_compute(channel, channel.counter.read()):
        pass


@pytest.mark.zero3(world_size=1)
def test_own_stream_is_none_of_deepspeeds(job):
    device = simulate()
    taken = streams.in_use()._own
    runtime.streams.add_deepspeeds(None, [taken])
    assert runtime.streams._own not in (taken, device.default, device.nccl)


@pytest.mark.zero3(world_size=2)
def test_blocks_are_gathered_on_deepspeeds_stream_beside_the_compute(job):
    device = simulate()
    _, model = job.configure(zero={"stage3_max_reuse_distance": 0}).pair(num_hidden_layers=3)
    engine, start, gathers, seen = job.engine(model), transfer.Gather.start, [], []
    gathering = engine_behind(engine).blocks._fetcher._stream = device.Stream()
    job.train(engine, steps=1)

    def recording(gather):
        assert device.current_stream() is gathering
        assert set(device.default.queue) <= set(gathering.queue)  # Its buffers are free by then.
        gathers.append(mock.Mock(return_value=True))
        gathering.queue.append(gathers[-1])
        start(gather)

    def compute(*_):
        seen.append([gather in device.default.queue for gather in gathers])
        device.default.queue.append(mock.Mock(return_value=True))

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(compute)
    with mock.patch.object(transfer.Gather, "start", recording):
        tiny.lm_loss(engine, 0, 0)
    assert seen == [[True, False], [True, True, False], [True, True, True]]  # It waits for its own, not for the next.
