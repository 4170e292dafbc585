"""Memory for gathers. One block's buffers serve the next, which on a CPU saves a page fault for every 4 kB."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_OWN_USES = 2  # of a storage that only its buffer uses: by that tensor, and by the storage's Python object


class Buffers:
    def __init__(self) -> None:
        self._spare: dict[object, list[Tensor]] = {}

    def take(self, like: Tensor, shape: tuple[int, int], device: torch.device) -> Tensor:
        spare = self._spare.get((shape, like.dtype, device))
        if not spare:  # The others are from another kind of block, and would only add to the peak.
            self._spare.clear()
        while spare:
            buffer = spare.pop()
            # Code may have kept a view of the weight that was in it.
            if torch._C._storage_Use_Count(buffer.untyped_storage()._cdata) == _OWN_USES:
                return buffer
        with torch.inference_mode(False):  # A tensor made in inference mode cannot become a parameter's data.
            return like.new_empty(shape, device=device)

    def give(self, buffers: Iterable[Tensor]) -> None:
        for buffer in buffers:
            self._spare.setdefault((buffer.shape, buffer.dtype, buffer.device), []).append(buffer)

    def clear(self) -> None:
        self._spare.clear()
