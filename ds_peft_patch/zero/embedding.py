"""Lookups in a partitioned table: ranks exchange ids, and each returns the rows that it owns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_peft_patch.ranks.channel import Channel, Request
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.zero import reads, saved, shards, transfer, writes

_WHAT = "looking up rows of an Embedding"


def patched_forward(original: Callable[[nn.Embedding, Tensor], Tensor]) -> Callable[[nn.Embedding, Tensor], Tensor]:
    # TorchScript compiles the source behind __wrapped__ with this module's globals, and so needs `F` here.
    @functools.wraps(original)
    def forward(self: nn.Embedding, input: Tensor) -> Tensor:
        # Not self.weight: under fx that is a proxy, which has every attribute.
        if hasattr(self._parameters.get("weight"), "ds_id"):
            return _forward(self, input, original)
        return original(self, input)

    return forward


def _forward(module: nn.Embedding, ids: Tensor, original: Callable[[nn.Embedding, Tensor], Tensor]) -> Tensor:
    table = module._parameters.get("weight")
    if module.max_norm is not None and not shards.is_held(table) and not shards.oddity(table):
        _renormalize(module, table, _distinct(table, ids)[0])
    if shards.is_gathered(table):
        return original(module, ids)
    learns = table.requires_grad and torch.is_grad_enabled()
    if (learns and shards.engine_of(table)) or shards.oddity(table):
        with reads.held([table], _WHAT, commits=None):
            saved.guard(table, type(module).__name__)
            return original(module, ids)
    distinct, positions = _distinct(table, ids)
    rows = lookup(table, distinct)
    if module.max_norm is not None:
        rows = _renormalized(module, rows)
    output = F.embedding(positions.to(rows.device), rows)
    return _Unreduced.apply(table, output, type(module).__name__) if learns else output


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """The rows for sorted, distinct ids."""
    channel = transfer.channel_of(table)
    channel.peers_may_read = True
    reply = reads.request(channel, [table], _WHAT, "rows", amount=len(ids))
    if not reply.agreed:
        (whole,) = reads.fetch([table], _WHAT, reply.values)
        return whole[ids.to(whole.device)]
    with channel.agreed(), channel.watched(_WHAT):
        if rows_are_cheaper(reply.amounts, table):
            rows = _exchange_rows(table, _all_ids(ids, reply.amounts, channel), channel)
        else:
            (whole,) = transfer.gather([table], channel)
            rows = whole[ids.to(whole.device)]
    return rows.to(table.device, table.dtype)


def rows_are_cheaper(amounts: Sequence[int], table: Tensor) -> bool:
    """Whether the rank with most ids receives fewer bytes as everyone's ids and its own rows than as the table."""
    row = table.ds_shape[1] * table.element_size()
    return max(amounts) * (8 * len(amounts) + row) < table.ds_shape[0] * row


class _Unreduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, output: Tensor, owner: str) -> Tensor:
        ctx.table, ctx.owner = table, owner
        return output.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, None]:
        saved.refuse_gradient(ctx.table, ctx.owner)
        return None, None, None


def _distinct(table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    distinct, positions = ids.unique(return_inverse=True)
    distinct = distinct.cpu()
    # torch's own error for an id out of range or of the wrong type, before this rank has involved the others.
    F.embedding(distinct, distinct.new_zeros(()).expand(table.ds_shape[0], 1))
    return distinct.long(), positions


def _all_ids(ids: Tensor, amounts: Sequence[int], channel: Channel) -> list[Tensor]:
    if channel.size == 1 or not max(amounts):
        return [ids] * channel.size
    device = shards.compute_device()
    padded = ids.new_zeros((channel.size, max(amounts)), device=device)
    padded[channel.rank, : len(ids)] = ids
    transfer.finish([channel.group._allgather_base(padded.view(-1), padded[channel.rank])], channel, device)
    return [row[:amount] for row, amount in zip(padded.cpu(), amounts, strict=True)]


def _elements_before(ids: Tensor, position: int, width: int) -> int:
    """How many elements of the rows `ids` lie before `position` in the flattened table."""
    row, column = divmod(position, width)
    index = int(torch.searchsorted(ids, row))
    return index * width + (column if index < len(ids) and ids[index] == row else 0)


def _owned_parts(table: Tensor, ids: Tensor) -> list[Tensor]:
    """This rank's elements of the rows `ids`, in order. Its first and last rows may be shared with its neighbours."""
    (start, stop), width, shard = shards.span(table), table.ds_shape[1], shards.local(table)
    head = min(-start % width, stop - start)
    first, count = (start + head) // width, (stop - start - head) // width
    inner = ids[(ids >= first) & (ids < first + count)] - first
    tail = head + count * width
    return [
        shard[: head if start // width in ids else 0],
        shard[head:tail].view(count, width).index_select(0, inner.to(shard.device)).view(-1),
        shard[tail : len(shard) if first + count in ids else tail],
    ]


def _exchange_rows(table: Tensor, wanted: Sequence[Tensor], channel: Channel) -> Tensor:
    """In rank order, the parts that arrive are exactly the wanted rows, flattened."""
    width, size, mine = table.ds_shape[1], table.ds_tensor.ds_numel, wanted[channel.rank]
    device = shards.compute_device()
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


def _renormalized(module: nn.Embedding, rows: Tensor) -> Tensor:
    return F.embedding(torch.arange(len(rows), device=rows.device), rows, None, module.max_norm, module.norm_type)


def _renormalize(module: nn.Embedding, table: Tensor, ids: Tensor) -> None:
    """`max_norm` changes the table itself. Store that for all ranks' rows, if all ranks are making this lookup."""
    channel = transfer.channel_of(table)
    reply = channel.ask(Request(Kind.OFFER, _WHAT, "max_norm", [table.ds_id], amount=len(ids)))
    if not reply.agreed:
        return
    with channel.changing_shards(after_collective=False), channel.agreed(), channel.watched(_WHAT), torch.no_grad():
        everyone = torch.cat(_all_ids(ids, reply.amounts, channel)).unique()
        rows = _renormalized(module, _exchange_rows(table, [everyone] * channel.size, channel))
        (start, stop), width, shard = shards.span(table), table.ds_shape[1], shards.local(table)
        places = (everyone[:, None] * width + torch.arange(width, device="cpu")).view(-1)
        mine = (places >= start) & (places < stop)
        shard[places[mine] - start] = rows.view(-1)[mine].to(shard)
        if shards.is_gathered(table):
            table.data[everyone] = rows.to(table.device, table.dtype)
        writes.after_write(table, shard, if_changed=True)
        transfer.note_write()
