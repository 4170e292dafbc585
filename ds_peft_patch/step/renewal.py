"""The whole copies that outlast an optimizer step: the resident weights', and the persistent ones'.

DeepSpeed would free the latter and make a collective for each, and with default settings every LoRA matrix is one.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.step import budget
from ds_peft_patch.weights import Weight, cache, transfer


class Renewal:
    """Made before a step. If all ranks still have their copies, the trained ones are overwritten where they are."""

    def __init__(self, plan: budget.Plan, trained: Sequence[Weight]) -> None:
        self._persistent, wanted = plan.persistent, {*plan.resident, *plan.persistent}
        self._copies = {w: w.kept for w in trained if w in wanted and cache.current(w) is not None and w.kept}
        self._moved = [w for w in self._copies if w.group.size() > 1 or not budget.is_its_shard(w)]
        self._rows = {w.id: rows for w in self._moved if (rows := self._copies[w].rows) is not None}
        self._copies |= {w: w.kept for w in plan.persistent if cache.current(w) is not None and w.kept}
        bundled = sum(rows.numel() for rows in self._rows.values() if rows.nbytes < transfer.OWN_TRANSFER)
        if len(self._rows) < len(self._moved) or bundled > plan.slack:
            self._copies, self._moved, self._rows = {}, [], {}  # The next forward gathers what is resident.
        self.digest = digest([[weight.id for weight in part] for part in (self._copies, self._persistent)])
        self._is_done = False

    def give_up(self) -> None:
        """Leave the persistent weights to DeepSpeed, and the resident ones to the next forward."""
        cache.drop(self._persistent)
        self._copies, self._moved, self._rows, self._persistent = {}, [], {}, []

    def run(self) -> None:
        """After the update, on all ranks."""
        known = {weight: copy.value for weight, copy in self._copies.items()}
        rest = [weight for weight in self._persistent if weight not in known]
        for channel, shared in transfer.by_channel(self._moved).items():
            with torch.inference_mode(False), channel.watched("in the optimizer step"):
                (gather := transfer.Gather(shared, channel, into=self._rows)).start()
                gather.values()
        for channel, shared in transfer.by_channel(w for w in rest if w.is_released).items():
            with channel.watched("in the optimizer step"):
                (gather := transfer.Gather(shared, channel)).start()
                values = gather.values()
            for weight in shared:
                cache.keep(weight, known.setdefault(weight, values[weight.id]))
                if weight.kept:
                    self._copies[weight] = weight.kept
        for weight in self._persistent:
            if weight in known and weight.is_released:
                weight.fill(known[weight])
        self._is_done = True

    def finish(self) -> None:
        """After the step has declared all copies of the trained weights out of date."""
        for weight, copy in self._copies.items() if self._is_done else ():
            weight.kept = copy
