"""Moving shards between ranks, on the data group or on the side channel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.ranks.channel import COMMISSION, Channel
from ds_peft_patch.ranks.counter import Counts
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.ranks.rounds import Route
from ds_peft_patch.weights import gradient, partials, streams
from ds_peft_patch.weights.buffers import Buffers, Layout, Room
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.retained import Keeper, RetainedShard
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.weight import Weight, id_of
from ds_peft_patch.wrapping import T

OWN_TRANSFER = 1 << 20  # bytes from which a weight is gathered straight into its own buffer
BUNDLE = 1 << 23  # bytes of smaller weights that share one transfer

Servable = Weight | RetainedShard
_SHAPE, _DEVICE, _STORED = map(attrgetter, ("shape", "device", "stored"))
_KIND = attrgetter("nbytes", "dtype")


def channel_of(weight: Weight) -> Channel:
    if channel := Peers.current.by_group.get(weight.group):
        return channel
    streams.start(weight.rank_device)
    return Peers.current.connect(weight.group, lambda channel: _ShardServer(channel, weight.rank_device))


def by_channel(weights: Iterable[Weight]) -> dict[Channel, list[Weight]]:
    grouped: dict[Channel, list[Weight]] = {}
    for _, run in itertools.groupby(weights, attrgetter("param.ds_process_group")):
        shared = list(run)
        grouped.setdefault(channel_of(shared[0]), []).extend(shared)
    return grouped


def serve_from_now_on(weight: Weight) -> None:
    """Open its channel if need be, for which all ranks must come, and keep its shard while they may read it."""
    server = channel_of(weight).server
    if isinstance(server, _ShardServer) and server.keeper:
        server.keeper.keep(weight)


def retain_all() -> None:
    """For the weights from before the plugin was last enabled, whose channels are still open."""
    for weight in list(Weights.current.by_id.values()):
        if weight.group in Peers.current.by_group:
            serve_from_now_on(weight)


class _Bundle(NamedTuple):
    """Weights that travel in one buffer."""

    weights: list[Servable]
    shards: list[Tensor]  # padded
    widths: tuple[int, ...]  # of those


class Gather:
    """An all-gather of plain shards that leaves the parameters as they are.

    It allocates first, which can come before ranks agree on it. Later, a rank without memory would break the job.
    """

    def __init__(
        self,
        weights: Sequence[Servable],
        channel: Channel,
        route: Route | None = None,
        spare: Buffers | None = None,
        into: Mapping[int, Tensor] = {},
    ) -> None:
        """`into` has, by id, the memory for all of them: a row for each rank's shard."""
        self._channel, self._route, self._spare, self._into = channel, route, spare or Buffers(), into
        self._device = weights[0].rank_device if weights and not route else torch.device("cpu")
        self._receives = not route or channel.rank in route.readers
        self._bundles = _bundles(weights, channel.size)
        self._wires = [self._allocate(bundle, as_one=len(bundle.weights) > 1) for bundle in self._bundles]
        self._works: list[dist.Work] = []
        self._upload: torch.Event | None = None
        self._next: Room | None = None  # for the last bundle's weights, once its buffer is lent
        self._values: dict[int, Tensor] = {}
        self.rooms: list[Room] = []  # those behind the values

    def start(self) -> None:
        """Copy this rank's shards into its row of each buffer, and begin to fill the other rows."""
        channel, route, tables = self._channel, self._route, [wire.rows[0] for wire in self._wires]
        own = [rows[channel.rank if self._receives else 0] for rows in tables]
        if route:
            assert channel.transport
            with streams.beside_compute(channel, route.entered):
                self._copy_shards(own)
            channel.transport.deliver(own, tables if self._receives else [], route.readers)
            return
        from_host = self._copy_shards(own)
        if Weights.current.streams and own:
            event = Weights.current.streams.note_read(from_host=from_host)
            self._upload = event if from_host else None
        self._works = [work for rows in tables for work in fill_rows(rows, channel)]

    def wait(self) -> None:
        """From now on the shards may change, and later work on the current stream finds the buffers full."""
        if self._upload:
            self._upload.synchronize()
            self._upload = None
        finish(self._works, self._channel, self._device)
        self._works.clear()

    @property
    def is_on_host(self) -> bool:
        return self._device.type == "cpu"

    def lend_buffer(self) -> None:
        """Wait, and offer the buffer to the next gather, which must not start before `values` has emptied it."""
        self.wait()
        if len(self._bundles[-1].weights) > 1:
            self._next = self._allocate(self._bundles[-1])
            self._spare.give([self._wires[-1]])

    def values(self) -> dict[int, Tensor]:
        """By id, each in storage of its own. With `into`, they are only there."""
        self.wait()
        while self._wires:
            bundle, room = self._bundles.pop(), self._wires.pop()
            if len(bundle.weights) > 1:
                room = self._unpack(bundle, room)
            self.rooms.append(room)
            self._values.update(zip(map(id_of, bundle.weights), room.values, strict=False))
        return self._values

    def _unpack(self, bundle: _Bundle, wire: Room) -> Room:
        room = self._next or self._allocate(bundle)
        with torch.inference_mode(False):
            torch.split_with_sizes_copy(wire.rows[0], room.widths, dim=1, out=room.rows)
        self._spare.give([] if self._next else [wire])
        self._next = None
        return room

    def _copy_shards(self, own: Sequence[Tensor]) -> bool:
        """Returns whether any was on another device."""
        crossed = False
        for bundle, row in zip(self._bundles, own, strict=True):
            if set(map(_DEVICE, shards := bundle.shards)) == {self._device}:
                torch.cat(shards, out=row)
                continue
            crossed = True
            for shard, part in zip(shards, row.split(list(bundle.widths)), strict=True):
                part.copy_(shard, non_blocking=not self.is_on_host)
        return crossed

    def _allocate(self, bundle: _Bundle, *, as_one: bool = False) -> Room:
        if self._into and not as_one:
            return Room([self._into[weight.id] for weight in bundle.weights])
        widths, ranks = bundle.widths, self._channel.size if self._receives else 1
        shapes = () if as_one or not self._receives else tuple(map(_SHAPE, bundle.weights))
        layout = Layout(self._device, bundle.shards[0].dtype, ranks, (sum(widths),) if as_one else widths, shapes)
        return self._spare.take(layout)


def finish(works: Sequence[dist.Work], channel: Channel, device: torch.device) -> None:
    for work in works:
        if device.type == "cpu" and channel.transport:
            channel.transport.wait(work)
        else:
            work.wait()  # NCCL: orders the streams, and does not block the host.


def broadcast(tensors: Sequence[Tensor], source: int, like: Weight, what: str) -> None:
    """Overwrite ordinary tensors with those of rank `source` among the ranks that share `like`."""
    channel, device = channel_of(like), like.rank_device
    if channel.size == 1:
        return
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor.data for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in alike])
        with channel.watched(what):
            finish([_broadcast(flat.view(torch.uint8), source, channel.group)], channel, device)
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _bundles(weights: Sequence[Servable], ranks: int) -> list[_Bundle]:
    shards = list(map(_STORED, weights))
    return [
        _Bundle(list(map(weights.__getitem__, places)), list(map(shards.__getitem__, places)), widths)
        for places, widths in _sort_into_bundles(tuple(map(_KIND, shards)), ranks, OWN_TRANSFER, BUNDLE)
    ]


@functools.lru_cache(maxsize=64)
def _sort_into_bundles(
    shards: tuple[tuple[int, torch.dtype], ...], ranks: int, alone_from: int, limit: int
) -> list[tuple[list[int], tuple[int, ...]]]:
    """From each shard's bytes and dtype: the places and widths of each bundle's. A model has few kinds of block."""
    bundles, filling, sizes = list[list[int]](), dict[torch.dtype, list[int]](), dict[torch.dtype, int]()
    for place, (nbytes, dtype) in enumerate(shards):
        if (size := nbytes * ranks) >= alone_from:
            bundles.append([place])
            continue
        if dtype not in filling or sizes[dtype] + size > limit:
            filling[dtype], sizes[dtype] = [], 0
            bundles.append(filling[dtype])
        filling[dtype].append(place)
        sizes[dtype] += size
    widths = [nbytes // dtype.itemsize for nbytes, dtype in shards]
    return [(places, tuple(widths[place] for place in places)) for places in bundles]


def batches(sized: Iterable[tuple[T, int]], limit: int = 0) -> Iterator[list[T]]:
    """Runs of items of at most `limit` bytes, by default BUNDLE, or of one item."""
    batch: list[T] = []
    total = 0
    for weight, size in sized:
        if batch and total + size > (limit or BUNDLE):
            yield batch
            batch, total = [], 0
        batch.append(weight)
        total += size
    if batch:
        yield batch


def fill_rows(rows: Tensor, channel: Channel) -> list[dist.Work]:
    """Start to give every rank's row to all the others, in place.

    It is an all-gather even where fewer would do. For a gather or an all-to-all, NCCL takes further buffers on first
    use, outside torch's cache, which a full device does not have.
    """
    if channel.size == 1 or not rows.numel():
        return []
    group, rows = channel.group, rows.view(torch.uint8)
    if rows.device.type == "cpu" and rows.nbytes >= OWN_TRANSFER:
        # gloo's all-gather works through a second buffer of full size, and takes twice as long.
        return [_broadcast(row, rank, group) for rank, row in enumerate(rows)]
    return [group._allgather_base(rows.view(-1), rows[channel.rank])]


def _broadcast(tensor: Tensor, source: int, group: dist.ProcessGroup) -> dist.Work:
    options = dist.BroadcastOptions()
    options.rootRank = source
    return group.broadcast([tensor], options)


class _ShardServer:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._channel, self.prefers_group = channel, device.type != "cpu"
        self.keeper = Keeper(channel.transport.gossip) if channel.transport else None

    def objection(self, ids: Sequence[int]) -> str:
        for key in ids:
            if (weight := self._find(key)) is None:
                return "that model no longer exists"
            if isinstance(weight, Weight) and not weight.is_plain:
                return f"the weights are {weight.format.value}"
            if len(weight.padded_shard) != weight.shard_numel:
                return "the weights are offloaded by offload_states"
        return ""

    def prepare(self, ids: Sequence[int], route: Route | None) -> Gather:
        return Gather([weight for weight in map(self._find, ids) if weight], self._channel, route)

    def summarize(self, weight_id: int, statistic: str, entered: Counts | None) -> float | list[float] | str:
        weight = self._find(weight_id)
        assert weight
        if entered is None:
            return partials.of_shard(weight.shard, statistic)
        if statistic.startswith(COMMISSION) and isinstance(weight, Weight):
            with streams.beside_compute(self._channel, entered):
                return Weights.current.on_commission(weight, statistic.removeprefix(COMMISSION))
        if statistic.startswith(COMMISSION):
            return "that model no longer exists"
        of_each = statistic.startswith("each ") and isinstance(weight, Gradient)
        results = []
        for shard in weight.store.shards().values() if of_each else [weight.shard]:  # type: ignore[union-attr]
            with streams.beside_compute(self._channel, entered):
                on_host = shard.cpu()
            results.append(partials.of_shard(on_host, statistic.removeprefix("each ")))
        return results if of_each else results[0]

    def stop(self) -> None:
        if self.keeper:
            self.keeper.shards.clear()

    def _find(self, key: int) -> Servable | None:
        if key < 0:
            return gradient.find(key)
        return Weights.current.by_id.get(key) or (self.keeper.shards.get(key) if self.keeper else None)
