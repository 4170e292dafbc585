"""Moving shards between ranks, on the data group or on the side line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.ranks import channels
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.zero import shards

OWN_TRANSFER = 1 << 20  # bytes from which a parameter is gathered straight into its own buffer
BUNDLE = 1 << 23  # bytes of smaller parameters that share one transfer
_last_write: list[Any] = []  # on a GPU, the event after which the shards hold the latest write


def channel_of(param: Tensor) -> Channel:
    shards.record(param)
    return channels.channel_for(shards.group_of(param), _ShardServer())


def by_channel(params: Sequence[Tensor]) -> dict[Channel, list[Tensor]]:
    grouped: dict[Channel, list[Tensor]] = {}
    for param in params:
        grouped.setdefault(channel_of(param), []).append(param)
    return grouped


def gather(params: Sequence[Tensor], channel: Channel, aside: bool = False) -> list[Tensor]:
    """Whole values of plain shards, each with storage of its own. Leaves the parameters as they are."""
    device = torch.device("cpu") if aside else shards.compute_device()
    values: dict[int, Tensor] = {}
    # A tensor made in inference mode cannot become a parameter's data.
    with torch.inference_mode(False), torch.no_grad():
        pending = []
        for bundle in _bundles(params, channel.size):
            own = [param.ds_tensor.data for param in bundle]
            rows = own[0].new_empty((channel.size, sum(map(len, own))), device=device)
            torch.cat([shard.to(device) for shard in own], out=rows[channel.rank])
            pending.append((bundle, rows, _fill_rows(rows, channel, aside)))
        while pending:
            bundle, rows, works = pending.pop(0)
            finish(works, channel, device)
            sizes = [param.ds_tensor.ds_numel for param in bundle]
            parts = [rows] if len(bundle) == 1 else torch.split_with_sizes_copy(rows, sizes, dim=1)
            for param, part in zip(bundle, parts, strict=True):
                unpadded = part if part.numel() == param.ds_numel else part.view(-1)[: param.ds_numel]
                values[param.ds_id] = unpadded.view(param.ds_shape)
    return [values[param.ds_id] for param in params]


def finish(works: Sequence[Any], channel: Channel, device: torch.device) -> None:
    for work in works:
        if device.type == "cpu" and channel.link:
            channel.link.wait(work)
        else:
            work.wait()  # NCCL: orders the streams, and does not block the host.


def broadcast(tensors: Sequence[Tensor], source: int, channel: Channel) -> None:
    """Overwrite ordinary tensors with those of the channel's rank `source`."""
    if channel.size == 1:
        return
    device = shards.compute_device()
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor.data for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in alike])
        finish([_broadcast(flat.view(torch.uint8), source, channel.group)], channel, device)
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def note_write() -> None:
    """Call after changing shards, so that the attendant's stream can wait for the change."""
    if not shards.accelerator().is_synchronized_device():
        event = shards.accelerator().Event()
        event.record()
        _last_write[:] = [event]


def _bundles(params: Sequence[Tensor], ranks: int) -> Iterator[list[Tensor]]:
    bundle: list[Tensor] = []
    total = 0
    for param in sorted(params, key=lambda param: str(param.ds_tensor.dtype)):
        size = param.ds_tensor.nbytes * ranks
        if size >= OWN_TRANSFER:
            yield [param]
            continue
        if bundle and (total + size > BUNDLE or bundle[0].ds_tensor.dtype != param.ds_tensor.dtype):
            yield bundle
            bundle, total = [], 0
        bundle.append(param)
        total += size
    if bundle:
        yield bundle


def _fill_rows(rows: Tensor, channel: Channel, aside: bool) -> list[Any]:
    """Start to give every rank's row to all the others, in place."""
    if channel.size == 1 or not rows.numel():
        return []
    group = channel.link.group if aside and channel.link else channel.group
    rows = rows.view(torch.uint8)
    if rows.device.type == "cpu" and rows.nbytes >= OWN_TRANSFER:
        # gloo's all-gather works through a second buffer of full size, and takes twice as long.
        return [_broadcast(row, rank, group) for rank, row in enumerate(rows)]
    return [group._allgather_base(rows.view(-1), rows[channel.rank])]


def _broadcast(tensor: Tensor, source: int, group: Any) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = source
    return group.broadcast([tensor], options)


class _ShardServer:
    def objection(self, ids: Sequence[int]) -> str:
        for ds_id in ids:
            param = shards.by_id.get(ds_id)
            if param is None or param.ds_tensor is None:
                return "that model no longer exists"
            if oddity := shards.oddity(param):
                return f"the weights are {oddity}"
            if param.ds_tensor.numel() != param.ds_tensor.ds_numel:
                return "the weights are offloaded by offload_states"
        return ""

    def serve(self, ids: Sequence[int], channel: Channel, aside: bool, keep: set[int]) -> dict[int, Tensor]:
        params = [shards.by_id[ds_id] for ds_id in ids]
        with _beside_main_stream(params) if aside else contextlib.nullcontext():
            values = gather(params, channel, aside)
        return {ds_id: value for ds_id, value in zip(ids, values, strict=True) if ds_id in keep}


@contextlib.contextmanager
def _beside_main_stream(params: Sequence[Tensor]) -> Iterator[None]:
    """The main stream may be stuck behind a NCCL collective that waits for the very rank that is asking."""
    devices = [param.ds_tensor.device for param in params if param.ds_tensor.device.type != "cpu"]
    if not devices:
        yield
        return
    accelerator = shards.accelerator()
    accelerator.set_device(devices[0].index)  # Each thread has a current device of its own.
    stream = accelerator.Stream()
    for event in _last_write:
        stream.wait_event(event)
    with accelerator.stream(stream):
        yield
