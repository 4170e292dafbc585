"""Some rows of a partitioned table: ranks exchange ids, and each returns the parts that it owns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.weights import gather, transfer, write
from ds_peft_patch.weights.device import compute_device
from ds_peft_patch.weights.param import ShardedParam

WHAT = "looking up rows of an Embedding"


def lookup(table: ShardedParam, ids: Tensor) -> Tensor:
    """The rows for sorted, distinct ids."""
    channel = transfer.channel_of(table)
    channel.peers_may_read = True
    reply = gather.request(channel, [table], WHAT, "rows", amount=len(ids))
    if not reply.agreed:
        (whole,) = gather.fetch([table], WHAT, reply.values)
        return whole[ids.to(whole.device)]
    with channel.agreed(), channel.watched(WHAT):
        if rows_are_cheaper(reply.amounts, table):
            rows = _exchange_rows(table, _all_ids(ids, reply.amounts, channel), channel)
        else:
            (whole := transfer.Gather([table], channel)).start()
            rows = whole.values()[table.id][ids.to(compute_device())]
    return rows.to(table.device, table.dtype)


def rows_are_cheaper(amounts: Sequence[int], table: ShardedParam) -> bool:
    """Whether the rank with most ids receives fewer bytes as everyone's ids and its own rows than as the table."""
    row = table.shape[1] * table.dtype.itemsize
    return max(amounts) * (8 * len(amounts) + row) < table.shape[0] * row


def update(table: ShardedParam, ids: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Store `change(rows)` for all ranks' `ids`, if all ranks are making this call."""
    channel = transfer.channel_of(table)
    with write.changing([table]), channel.agreed(), channel.watched(WHAT), torch.no_grad():
        reply = channel.write(WHAT, "rows", [table.id], amount=len(ids), optional=True)
        if not reply.agreed:
            return
        everyone = torch.cat(_all_ids(ids, reply.amounts, channel)).unique()
        rows = change(_exchange_rows(table, [everyone] * channel.size, channel))
        (start, stop), width, shard = table.span, table.shape[1], table.shard
        places = (everyone[:, None] * width + torch.arange(width, device="cpu")).view(-1)
        mine = (places >= start) & (places < stop)
        shard[places[mine] - start] = rows.view(-1)[mine].to(shard)
        if table.is_gathered:
            table.data[everyone] = rows.to(table.device, table.dtype)
        table.shard_changed(keep_precision=True)


def _all_ids(ids: Tensor, amounts: Sequence[int], channel: Channel) -> list[Tensor]:
    if channel.size == 1 or not max(amounts):
        return [ids] * channel.size
    device = compute_device()
    padded = ids.new_zeros((channel.size, max(amounts)), device=device)
    padded[channel.rank, : len(ids)] = ids
    transfer.finish([channel.group._allgather_base(padded.view(-1), padded[channel.rank])], channel, device)
    return [row[:amount] for row, amount in zip(padded.cpu(), amounts, strict=True)]


def _elements_before(ids: Tensor, position: int, width: int) -> int:
    """How many elements of the rows `ids` lie before `position` in the flattened table."""
    row, column = divmod(position, width)
    index = int(torch.searchsorted(ids, row))
    return index * width + (column if index < len(ids) and ids[index] == row else 0)


def _owned_parts(table: ShardedParam, ids: Tensor) -> list[Tensor]:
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


def _exchange_rows(table: ShardedParam, wanted: Sequence[Tensor], channel: Channel) -> Tensor:
    """In rank order, the parts that arrive are exactly the wanted rows, flattened."""
    width, size, mine = table.shape[1], table.shard_numel, wanted[channel.rank]
    device = compute_device()
    parts = [_owned_parts(table, ids) for ids in wanted]
    rows = outgoing = torch.cat([piece for pieces in parts for piece in pieces]).to(device)
    if channel.size > 1:
        bounds = [_elements_before(mine, rank * size, width) for rank in range(channel.size + 1)]
        rows, unit = outgoing.new_empty(len(mine) * width), outgoing.element_size()
        work = channel.group.alltoall_base(
            rows.view(torch.uint8),
            outgoing.view(torch.uint8),
            [(bounds[rank + 1] - bounds[rank]) * unit for rank in range(channel.size)],
            [sum(map(len, pieces)) * unit for pieces in parts],
        )
        transfer.finish([work], channel, device)
    return rows.view(len(mine), width)
