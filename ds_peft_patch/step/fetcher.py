"""Gathering a block's weights at once, and the next block's while this one computes.

The values are kept apart from the parameters, so nothing else sees a block that is on its way or kept for backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ds_peft_patch.activity import label
from ds_peft_patch.ranks.threads import in_backward
from ds_peft_patch.step import budget, saved
from ds_peft_patch.step.blocks import Block
from ds_peft_patch.weights import cache, gather, streams, transfer
from ds_peft_patch.weights.buffers import Buffers, Room


class _Copy:
    """The values of one block's weights, by id. Those in `pending` are on their way."""

    def __init__(self, block: Block) -> None:
        self.block, self.version = block, block.version
        self.values: dict[int, Tensor] = {}
        self.rooms: list[Room] = []
        self.pending: transfer.Gather | None = None


class Fetcher:
    """It holds the block in use and the next, and as many earlier ones as fit into `room` elements beside them."""

    def __init__(
        self, may_diverge: Callable[[], bool] = lambda: True, stream: torch.Stream | None = None, patient: bool = False
    ) -> None:
        """Unless ranks `may_diverge`, they must make the same calls here. `stream` is the one to gather on."""
        self.room = 0
        self.keeps: Callable[[Block], bool] | None = None  # while set, it uses the cache, and says what joins it
        self._may_diverge, self._stream, self._patient = may_diverge, stream, patient
        self._copies: dict[Block, _Copy] = {}  # the least recently used first
        self._ahead: _Copy | None = None
        self._last: tuple[Block, bool] | None = None  # the block in use, and whether that is in backward
        self._spare = Buffers()
        self._awaits_end = False

    def get(self, block: Block) -> Mapping[int, Tensor]:
        """Values for at least those of the block's weights that are released."""
        backwards = in_backward()
        if backwards and not self._awaits_end:
            self._awaits_end = True
            saved.at_end(self.finish)
        if self._last == (block, backwards) and block in self._copies:
            return self._arrived(self._take(block))
        if self._last and self._last[1] == backwards:
            self._last[0].observe(backwards, block)
        self._last, successor = (block, backwards), block.successor(backwards)
        copy = self._take(block)
        self._drop_ahead()
        ahead = self._take(successor) if successor else None
        self._trim(self.room - block.numel - max(block.numel, successor.numel if successor else 0))
        if ahead and copy.pending and copy.pending.is_on_host and ahead.block.numel == block.numel:
            # A CPU takes as long to unpack a block as the ranks are apart, so it does that during the next one's round.
            with self._awaiting(block):
                copy.pending.lend_buffer()
            self._request(ahead, copy.pending.values)
        values = self._arrived(copy)
        if ahead:
            self._request(ahead)
            self._ahead = ahead
        self._spare.clear()
        return values

    def leave(self) -> None:
        """After a block's forward. If no other is expected, what comes next may need the memory."""
        if not self._ahead:
            self._trim(self.room)
            self._spare.clear()

    def finish(self, *, keep: bool = False) -> None:
        """At the end of a forward or a backward."""
        if self._last:
            self._last[0].observe(self._last[1], None)
        self._last, self._awaits_end = None, False
        self._drop_ahead()
        self._trim(self.room if keep else 0)
        self._spare.clear()

    def _take(self, block: Block) -> _Copy:
        """Out of where it is kept. It is empty if the block has not been gathered, or has been written to since."""
        if self._ahead and self._ahead.block is block:
            if self._ahead.version == block.version:
                copy, self._ahead = self._ahead, None
                return copy
            self._drop_ahead()
        kept = self._copies.pop(block, None)
        copy = kept if kept and kept.version == block.version else _Copy(block)
        if self.keeps:
            copy.values |= {w.id: value for w in block.weights if (value := cache.current(w)) is not None}
        return copy

    def _arrived(self, copy: _Copy) -> Mapping[int, Tensor]:
        self._land(copy)
        self._request(copy)
        self._land(copy)
        self._copies[copy.block] = copy
        if self.keeps and self.keeps(copy.block):
            for weight in [weight for weight in copy.block.weights if weight.id in copy.values and not weight.kept]:
                cache.keep(weight, copy.values[weight.id])
                copy.rooms = []
        return copy.values

    def _request(self, copy: _Copy, meanwhile: Callable[[], object] | None = None) -> None:
        """`meanwhile` is called at least once before the transfer starts."""
        block, channel = copy.block, copy.block.channel
        assert channel
        if copy.pending:
            return
        if not (missing := [weight for weight in block.weights if weight.id not in copy.values and weight.is_released]):
            return
        if all(map(budget.is_its_shard, missing)):
            copy.values |= {weight.id: budget.shard_as_whole(weight) for weight in missing}
            return
        pending = transfer.Gather(missing, channel, spare=self._spare)
        if self._may_diverge() and not channel.is_agreed:
            reply = gather.request(channel, missing, block.what, "block", patient=self._patient, meanwhile=meanwhile)
            if not reply.agreed:
                del pending
                values = gather.fetch(missing, block.what, reply.values)
                copy.values |= {weight.id: value for weight, value in zip(missing, values, strict=True)}
                return
        if meanwhile:
            meanwhile()
        # The buffers were last used by the compute stream, and the shards were written by it.
        with label("gather_block"), channel.agreed(), streams.branching(self._stream):
            pending.start()
        copy.pending = pending

    def _land(self, copy: _Copy) -> None:
        if pending := copy.pending:
            copy.pending = None
            streams.join(self._stream)
            with self._awaiting(copy.block):
                copy.values |= pending.values()
            copy.rooms += pending.rooms
            for weight in copy.block.weights:
                if weight.parked_from and weight.id in copy.values:
                    with torch.inference_mode(False):
                        copy.values[weight.id], copy.rooms = copy.values[weight.id].cpu(), []

    @contextmanager
    def _awaiting(self, block: Block) -> Iterator[None]:
        assert block.channel
        with label("await_block"), block.channel.watched(block.what):
            yield

    def _drop_ahead(self) -> None:
        """Without waiting for its transfer, which a rank that has failed may never join."""
        if ahead := self._ahead:
            self._ahead = None
            if ahead.pending:
                streams.join(self._stream)
            else:
                self._copies[ahead.block] = ahead

    def _trim(self, room: int) -> None:
        held = sum(block.numel for block in self._copies)
        while self._copies and held > room:
            copy = self._copies.pop(next(iter(self._copies)))
            held -= copy.block.numel
            copy.values.clear()
            self._spare.give(copy.rooms)
