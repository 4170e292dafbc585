"""What grows with the number of ranks, counted on real ones."""

import collections
import math
import socket
from unittest import mock

import psutil
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same
from torch import nn

import ds_peft_patch
from ds_peft_patch.ranks import links, rendezvous
from ds_peft_patch.ranks.counter import CollectiveCounter
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.weights import transfer


def on(*sizes):
    return pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.zero3(world_size=n)) for n in sizes])


def sockets():
    return len(psutil.Process().net_connections("tcp"))


@on(2, 4, 8)
def test_steps_sockets_and_store_requests(job, size):
    requests, start, steps = collections.Counter(), rendezvous.Meeting.__init__, math.ceil(math.log2(size))

    class Counting:
        def __init__(self, store):
            self.store = store

        def __getattr__(self, name):
            requests[name] += 1
            return getattr(self.store, name)

    dist.barrier()
    before = sockets()
    with mock.patch.object(rendezvous.Meeting, "__init__", lambda self, store, *a: start(self, Counting(store), *a)):
        _, model = job.module_pair(lambda: nn.Linear(3, 3))
    assert sockets() - before == 1 + 4 * steps
    assert requests.total() - requests["set"] == 15 or job.rank == 0  # The first polls until all have come.
    requests.clear()
    channel, shift = transfer.channel_of(model.weight._zero_patch), links.Links.shift
    with (
        mock.patch.object(links.Links, "shift", autospec=True, side_effect=shift) as shifts,
        mock.patch.object(Transport, "exchange", autospec=True, side_effect=Transport.exchange) as rounds,
    ):
        assert channel.write("counting", "count", amount=job.rank).amounts == list(range(size))
    assert shifts.call_count == steps * rounds.call_count
    assert not requests


@on(3, 5)
@pytest.mark.parametrize("peers", ["in a collective", "in a round"])
def test_lone_read_goes_only_to_the_reader(job, size, peers):
    links._KEPT = 2  # As on many ranks, a link to another than a neighbour is closed again.
    plain, model = job.module_pair(lambda: nn.Linear(31, 7))
    dist.barrier()
    channel, before, allocate = transfer.channel_of(model.weight._zero_patch), sockets(), transfer.Gather._allocate
    rows = []
    with mock.patch.object(
        transfer.Gather, "_allocate", lambda *a, **k: rows.append((x := allocate(*a, **k)).layout.ranks) or x
    ):
        dist.barrier()
        channel.peers_may_read = peers == "in a round"
        for _ in range(2 * (job.rank == 1)):
            same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
        dist.barrier()
    by_all_gather = peers == "in a round" and tiny.device() != "cpu"
    assert set(rows) == {size if job.rank == 1 or by_all_gather else 1}
    dist.barrier()
    assert sockets() == before


@pytest.mark.zero3(world_size=2)
def test_stranger_on_the_port_is_turned_away(job):
    links._KEPT = 0
    _, model = job.module_pair(lambda: nn.Linear(3, 3))
    ours = transfer.channel_of(model.weight._zero_patch).transport.links
    with socket.create_connection(ours.addresses[job.rank]) as stranger:
        stranger.sendall(links._HELLO.pack(b"guess", 7, 7))
        with pytest.raises(TimeoutError):
            ours._accept(7, 7, mock.Mock(side_effect=[1, TimeoutError]))
        assert stranger.recv(1) == b""


@pytest.mark.zero3(world_size=3)
def test_idle_links_are_kept_alive(job):
    _, model = job.module_pair(lambda: nn.Linear(3, 3))
    ours = transfer.channel_of(model.weight._zero_patch).transport.links
    for link in [*ours._opened.values(), *ours._accepted.values()]:
        assert link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60
    assert len(ours._opened) == len(ours._accepted) == 4


@pytest.mark.zero3(world_size=2)
def test_collectives_are_counted_on_a_group_with_a_backend_for_each_device(job):
    backends = {"cpu": "gloo", torch.device(tiny.device()).type: dist.get_backend()}
    group, counter = dist.new_group(backend=",".join(map(":".join, backends.items()))), CollectiveCounter((0, 1))
    before = counter.read()
    for tensor in (torch.ones(1), tiny.noise(1)):
        dist.all_reduce(tensor, group=group)
    assert counter.read() == before + 2


@pytest.mark.zero3(world_size=2)
def test_only_a_blocking_collective_serves_first(job):
    job.module_pair(lambda: nn.Linear(3, 3))
    (channel,) = Peers.current.channels.values()
    channel.in_lockstep, x = True, tiny.noise(1)
    with mock.patch.object(channel, "ask", wraps=channel.ask) as ask:
        dist.all_reduce(x, async_op=True).wait()
        assert not ask.called
        dist.all_reduce(x)
        dist.all_gather([x.clone(), x.clone()], x)
        dist.barrier()
    assert [call.args[0].kind for call in ask.call_args_list] == [Kind.COLLECTIVE] * 3
