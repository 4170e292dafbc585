"""The least that a partitioned step must do beside DDP's: move each block that is not kept, in each direction."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch.ranks.threads import in_backward


class BareGathers:
    """Hooks that start the next block's transfer as a block begins. The model stays whole, and never reads the result.

    There is no engine, no agreement between ranks and no swapping of weights, and every buffer is made once.
    """

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        ranks, like = dist.get_world_size(), next(blocks[0].parameters())
        self._widths = [-(-param.numel() // ranks) for param in blocks[0].parameters()]
        self._shards = itertools.cycle([[like.new_ones(width) for width in self._widths] for _ in blocks])
        self._slots = [
            (like.new_zeros(ranks, sum(self._widths)), [like.new_zeros(ranks, width) for width in self._widths])
            for _ in range(2)
        ]
        self._works: list[dist.Work] = []
        for block in blocks:
            block.register_forward_pre_hook(self._before_forward)
            block.register_forward_hook(self._after_forward)

    def land(self) -> None:
        """A transfer brings a row from each rank, and a weight must be in one piece."""
        if self._works:
            while self._works:
                self._works.pop().wait()
            rows, weights = self._slots[0]
            torch.split_with_sizes_copy(rows, self._widths, dim=1, out=weights)

    def _advance(self, *_: object) -> None:
        self.land()
        self._slots.reverse()
        rows, _weights = self._slots[0]
        torch.cat(next(self._shards), out=rows[dist.get_rank()])
        self._works = start_gather(rows)

    def _before_forward(self, *_: object) -> None:
        if not in_backward():
            self._advance()

    def _after_forward(self, _: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
        if (node := (output if isinstance(output, Tensor) else output[0]).grad_fn) and not in_backward():
            node.register_prehook(self._advance)


def start_gather(rows: Tensor) -> list[dist.Work]:
    """Of each rank's row, by the faster way for the backend."""
    if rows.is_cpu:
        return [dist.broadcast(row, rank, async_op=True) for rank, row in enumerate(rows)]
    return [dist.group.WORLD._allgather_base(rows.view(-1), rows[dist.get_rank()])]
