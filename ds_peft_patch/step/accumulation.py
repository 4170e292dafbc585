"""An engine's reduced gradients from one optimizer step to the next, and what the user has done to them.

A script that drops or scales gradients may do so on one rank only, which does nothing without the plugin. So those
edits are only noted, and reach the shards in the next round, if all ranks have made the same.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any

from torch import Tensor

from ds_peft_patch.errors import warn_once
from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.step.reduction import Reducer
from ds_peft_patch.upstream import Optimizer
from ds_peft_patch.weights import Weight
from ds_peft_patch.weights.alias import Alias
from ds_peft_patch.weights.gradient import Gradient, key_of, weight_id_of

SMALL = 1 << 28  # bytes of shards that are copied before each batch of an accumulation, in case it is dropped


class Drop(IntEnum):
    BATCH = auto()  # what has come since the last engine.step()
    ALL = auto()


class Accumulation:
    def __init__(self, optimizer: Optimizer, reducer: Reducer) -> None:
        self._optimizer, self._reducer = optimizer, reducer
        self.present: set[int] = set()  # the ids of the weights that have a gradient
        self.is_spent = True  # whether the shards hold what the last optimizer step has used
        self.in_batch = False  # whether any has come since the last engine.step(), and so `p.grad` shows them
        self.drops_batches = False  # whether a batch is likely to be dropped, whatever the copy before it costs
        self.norms: dict[str, dict[int, list[float]]] = {}
        self._drops: dict[int, Drop] = {}
        # From before the batch: `present`, and each buffer with a copy.
        self._before: tuple[set[int], list[tuple[Tensor, Tensor]]] = set(), []
        self._current: dict[int, Gradient] = {}  # those that the user has asked for
        self._replaced: list[Gradient] = []
        self._kept: dict[int, Tensor] = {}  # the shards of replaced gradients that a script holds on some rank
        self._rounds = 0
        self._serials: dict[int | None, int] = {None: 0}  # by weight: the round in which its gradient was last replaced

    @property
    def scale(self) -> float:
        scaler = getattr(self._optimizer, "torch_autocast_gradscaler", None)
        return float(self._optimizer.loss_scale) * (scaler.get_scale() if scaler else 1)

    def shards(self) -> Mapping[int, Tensor]:
        return self._reducer.shards()

    def shard_of(self, gradient: Gradient) -> Tensor:
        return self._kept[gradient.id] if gradient.id in self._kept else self.shards()[gradient.weight.id]

    def show(self, weight: Weight) -> Tensor | None:
        if not self.in_batch or weight.id not in self.present:
            return None
        gradient = self._gradient(weight)
        if weight.id in self._drops and not gradient.zeroed:
            return None
        if (alias := gradient.aliases.get(gradient.shown)) is None:
            gradient.shown = id(alias := Alias.of(gradient))
        return alias

    def multiplier(self, weight: Weight) -> float:
        """What the edits that are only noted will do to a weight's gradient."""
        return 0.0 if weight.id in self._drops else getattr(self._current.get(weight.id), "multiplier", 1.0)

    def drop(self, weights: Iterable[Weight], drop: Drop, *, to_none: bool = True) -> None:
        if self.is_spent or (drop is Drop.BATCH and not self.in_batch):
            return
        for weight in [weight for weight in weights if weight.id in self.present]:
            if not to_none and self.show(weight) is not None:
                self._gradient(weight).zeroed = True
            elif gradient := self._current.get(weight.id):
                gradient.zeroed = False
            self._drops[weight.id] = max(drop, self._drops.get(weight.id, drop))

    def zero(self, gradient: Gradient) -> None:
        if self._is_current(gradient) and not self.is_spent:
            self._drops[gradient.weight.id] = Drop.ALL
        gradient.zeroed = True

    def note_write(self, gradient: Gradient) -> None:
        if self._is_current(gradient):
            if gradient.zeroed:
                self._drops.pop(gradient.weight.id, None)
            self._changed([gradient.weight.id])
        gradient.zeroed = False

    def note_set(self, weight: Weight) -> None:
        """DeepSpeed's setter is about to overwrite a weight's shard."""
        if self.is_spent:
            self._current.clear()
            self._restart()
        self._drops.pop(weight.id, None)
        if gradient := self._current.get(weight.id):
            gradient.multiplier, gradient.zeroed = 1.0, False
        self.present.add(weight.id)
        self._outdate()

    def edits(self) -> list[object]:
        """Those that have yet to reach the shards."""
        if self.is_spent:
            return []
        scaled = [(key, each.multiplier, each.zeroed) for key, each in sorted(self._current.items())]
        return [*(edit for edit in scaled if edit[1:] != (1, False)), *sorted(self._drops.items())]

    def note(self, assigned: Weight | None) -> list[object]:
        """What the other ranks need to know of this one's edits, and of the gradients that its script still holds."""
        leaving = [
            each for each in self._current.values() if self._is_leaving(each.weight.id) or each.weight is assigned
        ]
        return [digest(self.edits()), sorted(each.id for each in [*self._replaced, *leaving] if each.aliases)]

    def settle(self, notes: Sequence[Sequence[Any]], assigned: Weight | None) -> None:
        """In a round that all ranks have come to, before the shards change."""
        if len({edits for edits, _ in notes}) > 1:
            warn_once(
                "the ranks have dropped or scaled their gradients differently, which is ignored. Each has only a part "
                "of the averaged gradient, so call zero_grad, or change p.grad, in the same way on every rank."
            )
            self._drops.clear()
            for gradient in self._current.values():
                gradient.multiplier, gradient.zeroed = 1.0, False
        if assigned and self.in_batch and assigned.id in self.present:
            self._drops.setdefault(assigned.id, Drop.ALL)
            self._gradient(assigned).zeroed = False
        self._rounds += 1
        # As in torch, what a script holds of a gradient that is replaced keeps its values.
        held = {key for _, keys in notes for key in keys if key in self._kept or self._is_leaving(weight_id_of(key))}
        shards = self.shards()
        self._kept = {key: self._kept[key] if key in self._kept else shards[weight_id_of(key)].clone() for key in held}
        leaving = [self._current.pop(key) for key in list(filter(self._is_leaving, self._current))]
        self._replaced = [each for each in [*self._replaced, *leaving] if each.id in self._kept]
        self._restart() if self.is_spent else self._apply_edits()

    def expect(self, ids: Collection[int]) -> None:
        """These weights' shards are about to be added to."""
        if ids and not self.in_batch:
            buffers = self._reducer.buffers() if self.present else []
            affordable = self.drops_batches or sum(buffer.nbytes for buffer in buffers) <= SMALL
            self._before = set(self.present), [(buffer, buffer.clone()) for buffer in buffers if affordable]
            self.in_batch = True
        self.present.update(ids)
        self._outdate()

    def spend(self) -> None:
        """The shards stay as they are until more come, as some libraries read them after the step."""
        self.is_spent, self.in_batch, self._before = True, False, (set(), [])
        self._drops.clear()

    def _restart(self) -> None:
        self._reducer.restart()
        self.present, self.is_spent, self._serials = set(), False, {None: self._rounds}

    def _apply_edits(self) -> None:
        shards, (earlier, copies), changed = self.shards(), self._before, list(self._drops)
        for key, drop in self._drops.items():
            if drop is Drop.ALL or key not in earlier:
                shards[key].zero_()
                earlier.discard(key)
                self.present.difference_update([] if key in self._current else [key])
            elif not copies:
                self.drops_batches = True
                warn_once(
                    "zero_grad() in the middle of an accumulation could not drop the last batch, as it had been added "
                    "to the earlier ones. From now on it can, for the memory of one more copy of the gradients' shards."
                )
            else:
                shards[key].copy_(_part_of_copy(shards[key], copies))
            if key not in self._current:
                self._serials[key] = self._rounds
        for key, gradient in self._current.items():
            if gradient.multiplier != 1 and not gradient.zeroed:
                shards[key].mul_(gradient.multiplier)
                changed.append(key)
            gradient.multiplier, gradient.zeroed = 1.0, False
        self._drops.clear()
        self._changed(changed)

    def _is_leaving(self, weight_id: int) -> bool:
        """Whether the next round replaces this weight's gradient."""
        zeroed = weight_id in self._current and self._current[weight_id].zeroed
        return self.is_spent or (weight_id in self._drops and not zeroed)

    def _gradient(self, weight: Weight) -> Gradient:
        if weight.id not in self._current:
            key = key_of(weight.id, self._serials.get(weight.id, self._serials[None]))
            self._current[weight.id] = Gradient(weight, self, key)
            self._current[weight.id].scale = self.scale
        return self._current[weight.id]

    def _is_current(self, gradient: Gradient) -> bool:
        return self._current.get(gradient.weight.id) is gradient

    def _changed(self, ids: Collection[int]) -> None:
        for table in self.norms.values():
            for key in ids:
                table.pop(key, None)
        self._reducer.note_change(ids)

    def _outdate(self) -> None:
        self.norms.clear()
        for gradient in self._current.values():
            gradient.note_change()


def _part_of_copy(shard: Tensor, copies: list[tuple[Tensor, Tensor]]) -> Tensor:
    buffer, copy = next(pair for pair in copies if 0 <= shard.data_ptr() - pair[0].data_ptr() < pair[0].nbytes)
    return copy[shard.storage_offset() - buffer.storage_offset() :][: len(shard)]
