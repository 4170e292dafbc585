"""Moving shards between ranks, on the data group or on the side group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.ranks import groups
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import partials
from ds_peft_patch.weights.device import accelerator, compute_device
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.weights.remains import Keeper, Remains
from ds_peft_patch.wrapping import T

OWN_TRANSFER = 1 << 20  # bytes from which a weight is gathered straight into its own buffer
BUNDLE = 1 << 23  # bytes of smaller weights that share one transfer

Servable = ShardedParam | Remains


def channel_of(weight: ShardedParam) -> Channel:
    return groups.channel_for(weight.group, _ShardServer)


def by_channel(weights: Iterable[ShardedParam]) -> dict[Channel, list[ShardedParam]]:
    grouped: dict[Channel, list[ShardedParam]] = {}
    for weight in weights:
        grouped.setdefault(channel_of(weight), []).append(weight)
    return grouped


def serve_from_now_on(weight: ShardedParam) -> None:
    """Open its channel if need be, for which all ranks must come, and keep its shard while they may read it."""
    server = channel_of(weight).server
    if isinstance(server, _ShardServer) and server.keeper:
        server.keeper.keep(weight)


@contextlib.contextmanager
def keeping_shards() -> Iterator[None]:
    """For the weights from before the plugin was last enabled, whose channels are still open."""
    for weight in list(runtime.weights.values()):
        if weight.group in runtime.channels_by_group:
            serve_from_now_on(weight)
    yield


@contextlib.contextmanager
def reserved(weights: Sequence[Servable], channel: Channel, via_side_group: bool = False) -> Iterator[None]:
    """Allocate for a gather before ranks agree on it. Afterwards, a rank that has no memory would break the job."""
    buffers, device = runtime.thread.buffers, torch.device("cpu") if via_side_group else compute_device()
    before = set(buffers)
    try:
        for bundle in _bundles(weights, channel.size):
            buffers[_key(bundle, device)] = _rows_for(bundle, channel, device)
        yield
    finally:
        for key in set(buffers) - before:
            del buffers[key]


def all_gather(weights: Sequence[Servable], channel: Channel, via_side_group: bool = False) -> list[Tensor]:
    """Whole values of plain shards, each with storage of its own. Leaves the parameters as they are."""
    device = torch.device("cpu") if via_side_group else compute_device()
    values: dict[Servable, Tensor] = {}
    # A tensor made in inference mode cannot become a parameter's data.
    with torch.inference_mode(False), torch.no_grad():
        pending = []
        for bundle in _bundles(weights, channel.size):
            rows = _rows_for(bundle, channel, device)
            torch.cat([weight.padded_shard.to(device) for weight in bundle], out=rows[channel.rank])
            pending.append((bundle, rows, _fill_rows(rows, channel, via_side_group)))
        while pending:
            bundle, rows, works = pending.pop(0)
            finish(works, channel, device)
            sizes = [weight.shard_numel for weight in bundle]
            parts = [rows] if len(bundle) == 1 else torch.split_with_sizes_copy(rows, sizes, dim=1)
            for weight, part in zip(bundle, parts, strict=True):
                unpadded = part if part.numel() == weight.numel else part.view(-1)[: weight.numel]
                values[weight] = unpadded.view(weight.shape)
    return [values[weight] for weight in weights]


def finish(works: Sequence[dist.Work], channel: Channel, device: torch.device) -> None:
    for work in works:
        if device.type == "cpu" and channel.transport:
            channel.transport.wait(work)
        else:
            work.wait()  # NCCL: orders the streams, and does not block the host.


def broadcast(tensors: Sequence[Tensor], source: int, channel: Channel) -> None:
    """Overwrite ordinary tensors with those of the channel's rank `source`."""
    if channel.size == 1:
        return
    device = compute_device()
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor.data for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in alike])
        finish([_broadcast(flat.view(torch.uint8), source, channel.group)], channel, device)
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _key(bundle: Sequence[Servable], device: torch.device) -> object:
    return device, *(weight.id for weight in bundle)


def _rows_for(bundle: Sequence[Servable], channel: Channel, device: torch.device) -> Tensor:
    """A row for each rank's shards."""
    if (rows := runtime.thread.buffers.pop(_key(bundle, device), None)) is not None:
        return rows
    with torch.inference_mode(False):
        width = sum(weight.shard_numel for weight in bundle)
        return bundle[0].padded_shard.new_empty((channel.size, width), device=device)


def _bundles(weights: Sequence[Servable], ranks: int) -> Iterator[list[Servable]]:
    by_dtype: dict[torch.dtype, list[tuple[Servable, int]]] = {}
    for weight in weights:
        shard = weight.padded_shard
        by_dtype.setdefault(shard.dtype, []).append((weight, shard.nbytes * ranks))
    for dtype in sorted(by_dtype, key=str):
        yield from ([weight] for weight, size in by_dtype[dtype] if size >= OWN_TRANSFER)
        yield from batches((weight, size) for weight, size in by_dtype[dtype] if size < OWN_TRANSFER)


def batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Runs of weights of at most BUNDLE bytes, or of one weight."""
    batch: list[T] = []
    total = 0
    for weight, size in sized:
        if batch and total + size > BUNDLE:
            yield batch
            batch, total = [], 0
        batch.append(weight)
        total += size
    if batch:
        yield batch


def _fill_rows(rows: Tensor, channel: Channel, via_side_group: bool) -> list[dist.Work]:
    """Start to give every rank's row to all the others, in place."""
    if channel.size == 1 or not rows.numel():
        return []
    group = channel.transport.group if via_side_group and channel.transport else channel.group
    rows = rows.view(torch.uint8)
    if rows.device.type == "cpu" and rows.nbytes >= OWN_TRANSFER:
        # gloo's all-gather works through a second buffer of full size, and takes twice as long.
        return [_broadcast(row, rank, group) for rank, row in enumerate(rows)]
    return [group._allgather_base(rows.view(-1), rows[channel.rank])]


def _broadcast(tensor: Tensor, source: int, group: dist.ProcessGroup) -> dist.Work:
    options = dist.BroadcastOptions()
    options.rootRank = source
    return group.broadcast([tensor], options)


class _ShardServer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.keeper = Keeper(channel.transport.board, channel.size) if channel.transport else None

    @contextlib.contextmanager
    def preparing(self, ids: Sequence[int], *, moves: bool, via_side_group: bool) -> Iterator[str]:
        with contextlib.ExitStack() as stack:
            try:
                if not (objection := self._objection(ids)) and moves:
                    stack.enter_context(reserved(_find(ids), self._channel, via_side_group))
            except RuntimeError as error:
                objection = f"there is no memory to serve it ({error})"
            yield objection

    def _objection(self, ids: Sequence[int]) -> str:
        for key in ids:
            if (weight := runtime.weights.get(key) or runtime.shards.get(key)) is None:
                return "that model no longer exists"
            if isinstance(weight, ShardedParam) and not weight.is_plain:
                return f"the weights are {weight.format.value}"
            if len(weight.padded_shard) != weight.shard_numel:
                return "the weights are offloaded by offload_states"
        return ""

    def serve(self, ids: Sequence[int], via_side_group: bool, keep: set[int]) -> dict[int, Tensor]:
        weights = _find(ids)
        with _beside_main_stream(weights) if via_side_group else contextlib.nullcontext():
            values = all_gather(weights, self._channel, via_side_group)
        return {key: value for key, value in zip(ids, values, strict=True) if key in keep}

    def summarize(self, weight_id: int, statistic: str) -> float:
        (weight,) = _find([weight_id])
        with _beside_main_stream([weight]):
            return partials.of_shard(weight.shard, statistic)


def _find(ids: Sequence[int]) -> list[Servable]:
    return [runtime.weights.get(key) or runtime.shards[key] for key in ids]


@contextlib.contextmanager
def _beside_main_stream(weights: Sequence[Servable]) -> Iterator[None]:
    """The main stream may be stuck behind a NCCL collective that waits for the very rank that is asking."""
    devices = [device for weight in weights if (device := weight.padded_shard.device).type != "cpu"]
    if not devices:
        yield
        return
    accelerator().set_device(devices[0].index)  # Each thread has a current device of its own.
    stream = accelerator().Stream()
    if runtime.last_write:
        stream.wait_event(runtime.last_write)
    with accelerator().stream(stream):
        yield
