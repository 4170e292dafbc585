"""Moving shards between ranks, on the data group or on the side channel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, itemgetter

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.ranks.channel import COMMISSION, Channel
from ds_peft_patch.ranks.counter import Counts
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.ranks.rounds import Route
from ds_peft_patch.weights import gradient, partials, streams
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.retained import Keeper, RetainedShard
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.weight import Weight
from ds_peft_patch.wrapping import T

OWN_TRANSFER = 1 << 20  # bytes from which a weight is gathered straight into its own buffer
BUNDLE = 1 << 23  # bytes of smaller weights that share one transfer

Servable = Weight | RetainedShard
_Bundle = list[tuple[Servable, Tensor]]  # weights that travel in one buffer, each with its padded shard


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


def is_unshared(tensor: Tensor) -> bool:
    return _uses(tensor) == _own_uses()


def _uses(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@functools.cache
def _own_uses() -> int:
    """Newer releases of torch count the storage's Python object too."""
    return _uses(torch.empty_strided((1,), (1,), device="cpu"))


class Buffers:
    """Memory for gathers. One block's serves the next, which on a CPU saves a page fault for every 4 kB."""

    def __init__(self) -> None:
        self._spare: dict[object, list[Tensor]] = {}

    def take(self, like: Tensor, shape: tuple[int, int], device: torch.device) -> Tensor:
        spare = self._spare.get((shape, like.dtype, device))
        if not spare:  # The others are from another kind of block, and would only add to the peak.
            self._spare.clear()
        while spare:
            buffer = spare.pop()
            if is_unshared(buffer):  # Code may have kept a view of the weight that was in it.
                return buffer
        with torch.inference_mode(False):  # A tensor made in inference mode cannot become a parameter's data.
            return like.new_empty(shape, device=device)

    def give(self, buffers: Iterable[Tensor]) -> None:
        for buffer in buffers:
            self._spare.setdefault((buffer.shape, buffer.dtype, buffer.device), []).append(buffer)

    def clear(self) -> None:
        self._spare.clear()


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
        """`into` has, by id, the memory for any of them: a row for each rank's shard."""
        self._channel, self._route, self._spare, self._into = channel, route, spare or Buffers(), into
        self._device = weights[0].rank_device if weights and not route else torch.device("cpu")
        self._receives = not route or channel.rank in route.readers
        self._bundles = list(_bundles(weights, channel.size))
        self._rows = [self._allocate(bundle) for bundle in self._bundles]
        self._works: list[dist.Work] = []
        self._upload: torch.Event | None = None
        self.buffers: list[Tensor] = []  # those behind the values

    def start(self) -> None:
        """Copy this rank's shards into its row of each buffer, and begin to fill the other rows."""
        channel, route = self._channel, self._route
        own = [rows[channel.rank if self._receives else 0] for rows in self._rows]
        if route:
            assert channel.transport
            with streams.beside_compute(channel, route.entered):
                self._copy_shards(own)
            channel.transport.deliver(own, self._rows if self._receives else [], route.readers)
            return
        from_host = self._copy_shards(own)
        if Weights.current.streams and own:
            event = Weights.current.streams.note_read(from_host=from_host)
            self._upload = event if from_host else None
        self._works = [work for rows in self._rows for work in fill_rows(rows, channel)]

    def wait(self) -> None:
        """From now on the shards may change, and later work on the current stream finds the buffers full."""
        if self._upload:
            self._upload.synchronize()
            self._upload = None
        finish(self._works, self._channel, self._device)
        self._works.clear()

    def land(self) -> Iterator[tuple[Servable, Tensor]]:
        """Each weight with its rows, in storage of their own."""
        self.wait()
        while self._rows:
            bundle, parts = self._bundles.pop(), [self._rows.pop()]
            if len(bundle) > 1:
                rows, parts = parts[0], [self._allocate([entry]) for entry in bundle]
                torch.split_with_sizes_copy(rows, [shard.numel() for _, shard in bundle], dim=1, out=parts)
                self._spare.give([rows])
                del rows
            self.buffers += parts
            yield from zip(map(itemgetter(0), bundle), parts, strict=True)

    def values(self) -> dict[int, Tensor]:
        """By id."""
        values = {}
        with torch.inference_mode(False):
            for weight, rows in self.land():
                unpadded = rows if rows.numel() == weight.numel else rows.view(-1)[: weight.numel]
                values[weight.id] = unpadded.view(weight.shape)
        return values

    def _copy_shards(self, own: Sequence[Tensor]) -> bool:
        """Returns whether any was on another device."""
        crossed = False
        for bundle, row in zip(self._bundles, own, strict=True):
            shards = [shard for _, shard in bundle]
            if all(shard.device == self._device for shard in shards):
                torch.cat(shards, out=row)
                continue
            crossed = True
            for shard, part in zip(shards, row.split([len(shard) for shard in shards]), strict=True):
                part.copy_(shard, non_blocking=self._device.type != "cpu")
        return crossed

    def _allocate(self, bundle: _Bundle) -> Tensor:
        """A row for each rank's shards."""
        if len(bundle) == 1 and (given := self._into.get(bundle[0][0].id)) is not None:
            return given
        width = bundle[0][1].numel() if len(bundle) == 1 else sum(shard.numel() for _, shard in bundle)
        return self._spare.take(bundle[0][1], (self._channel.size if self._receives else 1, width), self._device)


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


def _bundles(weights: Sequence[Servable], ranks: int) -> Iterator[_Bundle]:
    by_dtype: dict[torch.dtype, list[tuple[tuple[Servable, Tensor], int]]] = {}
    for weight in weights:
        shard = weight.stored
        by_dtype.setdefault(shard.dtype, []).append(((weight, shard), shard.nbytes * ranks))
    for dtype in sorted(by_dtype, key=str):
        yield from ([entry] for entry, size in by_dtype[dtype] if size >= OWN_TRANSFER)
        yield from batches((entry, size) for entry, size in by_dtype[dtype] if size < OWN_TRANSFER)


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
