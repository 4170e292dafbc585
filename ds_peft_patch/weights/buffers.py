"""Memory for gathers. One block's serves the next, which saves several calls into torch for each weight."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    ranks: int
    widths: tuple[int, ...]  # of each weight's padded shard
    shapes: tuple[torch.Size, ...]  # of the weights, if their values are wanted


class Room:
    """For each of some weights, a storage with a row for each rank's shard. `values` views them in the true shapes."""

    def __init__(self, rows: list[Tensor], layout: Layout | None = None) -> None:
        self.rows, self.layout = rows, layout
        self.widths = layout.widths if layout else [each.shape[1] for each in rows]
        self.values = list(map(_unpadded, rows, layout.shapes)) if layout else []
        self._storages = [each.untyped_storage()._cdata for each in rows] if layout else []
        self._own_uses = self._uses()

    @property
    def is_free(self) -> bool:
        """Code may have kept a view of a weight that was in it."""
        return self._uses() == self._own_uses

    def _uses(self) -> int:
        return sum(map(torch._C._storage_Use_Count, self._storages))


class Buffers:
    def __init__(self) -> None:
        self._spare: dict[Layout | None, list[Room]] = {}

    def take(self, layout: Layout) -> Room:
        spare = self._spare.get(layout)
        if not spare:  # The others are from another kind of block, and would only add to the peak.
            self._spare.clear()
        while spare:
            if spare[-1].is_free:
                return spare.pop()
            del spare[-1]
        new = functools.partial(torch.empty_strided, dtype=layout.dtype, device=layout.device)
        with torch.inference_mode(False):  # A tensor made in inference mode cannot become a parameter's data.
            return Room([new((layout.ranks, width), (width, 1)) for width in layout.widths], layout)

    def give(self, rooms: Iterable[Room]) -> None:
        """Whoever goes on using one of their values must hold a view of it, and not that very tensor."""
        for room in rooms:
            self._spare.setdefault(room.layout, []).append(room)

    def clear(self) -> None:
        self._spare.clear()


def is_unshared(tensor: Tensor) -> bool:
    return _uses(tensor) == _own_uses()


def _uses(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@functools.cache
def _own_uses() -> int:
    """Newer releases of torch count the storage's Python object too."""
    return _uses(torch.empty_strided((1,), (1,), device="cpu"))


def _unpadded(rows: Tensor, shape: Sequence[int]) -> Tensor:
    numel = torch.Size(shape).numel()
    return (rows if rows.numel() == numel else rows.view(-1)[:numel]).view(shape)
