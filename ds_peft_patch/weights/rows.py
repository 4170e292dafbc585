"""Some rows of a partitioned table: ranks exchange ids, and each returns the parts that it owns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.weights import gather, storing, transfer, write
from ds_peft_patch.weights.weight import Weight

WHAT = "looking up rows of an Embedding"


def lookup(table: Weight, ids: Tensor) -> Tensor:
    """The rows for sorted, distinct ids."""
    channel = transfer.channel_of(table)
    channel.peers_may_read = True
    if channel.size == 1:
        return _rows(table, ids)
    few = channel.transport and are_few(len(ids) * channel.size, table)
    wanted = channel.together(WHAT, table.id, ids.tolist() if few else None).notes
    if len(wanted) < channel.size or None in wanted.values():
        return _from_whole(table, ids)
    everyones = _union(wanted.values())
    rows = _rows(table, everyones)
    return rows[torch.searchsorted(everyones, ids).to(rows.device)]


def are_few(count: int, table: Weight) -> bool:
    """Whether so many rows are worth an exchange of their own."""
    return count < table.shape[0]


def update(table: Weight, ids: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Store `change(rows)` for all ranks' `ids`, if all ranks are making this call."""
    channel = transfer.channel_of(table)
    with write.changing([table]), channel.agreed(), torch.no_grad():
        reply = channel.write(WHAT, "rows", [table.id], note=ids.tolist(), optional=True)
        if not reply.agreed:
            return
        wanted = list(reply.notes.values())
        if channel.size > 1 and not channel.transport:
            dist.all_gather_object(wanted, ids.tolist(), group=channel.group)
        everyones = _union(wanted)
        rows = change(_rows(table, everyones))
        (start, stop), width, shard = table.span, table.shape[1], table.shard
        places = (everyones[:, None] * width + torch.arange(width, device="cpu")).view(-1)
        mine = (places >= start) & (places < stop)
        shard[places[mine] - start] = rows.view(-1)[mine].to(shard)
        if table.await_whole():
            table.data[everyones] = rows.to(table.data)
        storing.shard_changed(table, keep_precision=True)


def _union(wanted: Iterable[list[int]]) -> Tensor:
    return torch.asarray(sorted(set().union(*wanted)), dtype=torch.long, device="cpu")


def _rows(table: Weight, ids: Tensor) -> Tensor:
    """For ids that all ranks share. In rank order, the parts that they own are exactly those rows, flattened."""
    channel, width = transfer.channel_of(table), table.shape[1]
    bounds = [_elements_before(ids, rank * table.shard_numel, width) for rank in range(channel.size + 1)]
    sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
    if not are_few(max(sizes) * channel.size // max(width, 1), table):
        return _from_whole(table, ids)
    parts = table.padded_shard.new_empty((channel.size, max(sizes)), device=table.rank_device)
    parts[channel.rank, : sizes[channel.rank]] = torch.cat(_owned_parts(table, ids))
    # Only now, so that a rank without the memory has not left the others waiting in the collective.
    if not (reply := gather.request(channel, [table], WHAT, f"rows {digest(ids.tolist())}")).agreed:
        return _from_whole(table, ids, reply.values)
    with channel.agreed(), channel.watched(WHAT):
        transfer.finish(transfer.fill_rows(parts, channel), channel, parts.device)
    rows = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
    return rows.view(len(ids), width).to(table.device, table.dtype)


def _from_whole(table: Weight, ids: Tensor, served: Mapping[int, Tensor] | None = None) -> Tensor:
    (whole,) = gather.fetch([table], WHAT, served)
    return whole[ids.to(whole.device)]


def _elements_before(ids: Tensor, position: int, width: int) -> int:
    """How many elements of the rows `ids` lie before `position` in the flattened table."""
    row, column = divmod(position, width)
    index = int(torch.searchsorted(ids, row))
    return index * width + (column if index < len(ids) and ids[index] == row else 0)


def _owned_parts(table: Weight, ids: Tensor) -> list[Tensor]:
    """This rank's elements of the rows `ids`, in order. Its first and last rows may be shared with its neighbours."""
    (start, stop), width, shard = table.span, table.shape[1], table.shard
    head = min(-start % width, stop - start)
    first, count = (start + head) // width, (stop - start - head) // width
    inner = ids[(ids >= first) & (ids < first + count)] - first
    tail = head + count * width
    return [
        shard[: head if start // width in ids else 0],
        shard[head:tail].view(count, width).index_select(0, inner.to(shard.device)).view(-1),
        shard[tail : len(shard) if first + count in ids else tail],
    ]
