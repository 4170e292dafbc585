"""A large matrix, some rows at a time. Each piece takes as many rows from every rank, so it is one all-gather."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ds_peft_patch.weights import gather, transfer
from ds_peft_patch.weights.weight import Weight

SMALLEST = 1 << 24  # bytes of a piece
_MOST = 8  # pieces


class Piece(NamedTuple):
    """A row that straddles two shards comes twice, each time with zeros for the other part."""

    rows: Tensor  # valid until the next piece is asked for
    places: list[tuple[slice, slice]]  # where some of them are in `rows`, and where in the matrix


def are_worthwhile(weight: Weight) -> bool:
    return weight.nbytes > 2 * SMALLEST and weight.is_plain and weight.group.size() > 1


def of(weight: Weight, what: str) -> Generator[Piece]:
    """The next piece travels while the caller uses this one. A rank that is on its own gets the whole as one piece.

    A caller that stops early must close it.
    """
    channel, (height, width), size = transfer.channel_of(weight), weight.shape, weight.shard_numel
    spans = [(min(r * size // width, height), min(-(-(r + 1) * size // width), height)) for r in range(channel.size)]
    most = max(stop - start for start, stop in spans)
    step = -(-most // min(-(-weight.nbytes // SMALLEST), _MOST))
    with torch.inference_mode(False):
        buffers = weight.padded_shard.new_empty((2, channel.size, step * width), device=weight.rank_device)
    if not (reply := gather.request(channel, [weight], what, "pieces")).agreed:
        del buffers
        yield Piece(gather.fetch([weight], what, reply.values)[0], [(slice(None), slice(None))])
        return

    def start(index: int) -> list[torch.distributed.Work]:
        _copy_rows(weight, (spans[channel.rank][0] + index * step) * width, buffers[index % 2, channel.rank])
        with channel.agreed():
            return transfer.fill_rows(buffers[index % 2], channel)

    def arrivals() -> Iterator[tuple[int, Tensor]]:
        works = start(0)
        for index, done in enumerate(range(0, most, step)):
            with channel.watched(what):
                transfer.finish(works, channel, buffers.device)
            works = start(index + 1) if done + step < most else []
            yield done, buffers[index % 2]

    coming = arrivals()
    try:
        for done, rows in coming:
            counts = [(first + done, min(step, stop - first - done)) for first, stop in spans]
            places = [(slice(r * step, r * step + n), slice(at, at + n)) for r, (at, n) in enumerate(counts) if n > 0]
            yield Piece(rows.view(-1, width).to(weight.device, weight.dtype), places)
    finally:  # The other ranks count on every piece, even if this one has run out of memory.
        for _ in coming:
            pass


def _copy_rows(weight: Weight, begin: int, target: Tensor) -> None:
    """This rank's part of the flattened weight from `begin` on, and zeros for the rest."""
    start, stop = weight.span
    low = min(max(start - begin, 0), len(target))
    high = max(min(stop - begin, len(target)), low)
    target[:low].zero_()
    target[low:high].copy_(weight.shard[begin + low - start : begin + high - start])
    target[high:].zero_()
