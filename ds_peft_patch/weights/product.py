"""Adding a low-rank product to a weight, where each rank computes only its own rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_peft_patch.weights import storing
from ds_peft_patch.weights.weight import Weight

_CPU_TILE, _GPU_TILE = 1 << 17, 1 << 22  # elements of a product that exist at a time, where it must be rounded


def add_product(
    weight: Weight, left: Tensor, right: Tensor, scale: float, *, round_first: bool, dry_run: bool = False
) -> bool:
    """Add `scale * left @ right` to a plain 2-D weight, inside `write.writing`.

    `round_first` casts the product to the weight's dtype before the sum. A dry run changes nothing, and returns
    whether this rank's part would be finite.
    """
    (start, stop), width, shard = weight.span, weight.shape[1], weight.shard
    if weight.await_whole() and not dry_run:
        _add_rows(weight.data.view(-1), 0, width, left, right, scale, round_first)
        shard.copy_(weight.data.view(-1)[start:stop])
    else:
        target = shard.to(left.device, copy=dry_run)
        _add_rows(target, start, width, left, right, scale, round_first)
        if dry_run:
            return bool(target.isfinite().all())
        if target is not shard:
            shard.copy_(target)
    storing.shard_changed(weight)
    return True


def _add_rows(
    flat: Tensor, start: int, width: int, left: Tensor, right: Tensor, scale: float, round_first: bool
) -> None:
    """`flat` is the weight from element `start` on; its first and last rows may be cut."""
    if not width:
        return
    head = min(-start % width, len(flat))
    rows = (len(flat) - head) // width
    pieces = [
        (0, 1, start % width, head),
        (head, rows, 0, width),
        (head + rows * width, 1, 0, len(flat) - head - rows * width),
    ]
    for offset, count, column, columns in pieces:
        if not count * columns:
            continue
        row = (start + offset) // width
        target = flat[offset : offset + count * columns].view(count, columns)
        a, b = left[row : row + count].to(flat.device), right[:, column : column + columns].to(flat.device)
        if flat.dtype == a.dtype == torch.float32:
            target.addmm_(a, b, alpha=scale)
            continue
        wide = torch.float32 if flat.device.type == "cpu" and a.element_size() == 2 else a.dtype  # as PEFT does
        b, height = b.to(wide), max(1, (_CPU_TILE if flat.device.type == "cpu" else _GPU_TILE) // columns)
        for tile, factor in zip(target.split(height), a.split(height), strict=True):
            product = (factor.to(wide) @ b).mul_(scale).to(a.dtype)
            tile.add_(product.to(flat.dtype) if round_first else product)
