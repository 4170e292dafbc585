"""Stepping the user's optimizer as torch does: a weight without a gradient keeps its values, its state and its count.

DeepSpeed gives the optimizer one flat tensor for a *group* of weights, with one count of steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import warn_once
from ds_peft_patch.patches import REQUIRES_GRAD
from ds_peft_patch.upstream import ADAMS, CHECKPOINT_KEY, Optimizer, is_one_of
from ds_peft_patch.weights import Weight, weight_of
from ds_peft_patch.wrapping import replaced

if TYPE_CHECKING:
    from ds_peft_patch.step.shapes import WholeOptimizer

State = dict[str, Any]  # an optimizer's, for one tensor
_EXACT = ADAMS | {"SGD"}  # Their state has nothing but tensors of the parameter's shape, and the count.
_IDLE = -1


class Updates:
    """It lives on DeepSpeed's optimizer."""

    def __init__(self, optimizer: Optimizer, inner: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        # By parameter group, as the user made them. DeepSpeed leaves out those that are frozen at its start.
        self.members: list[list[nn.Parameter]] = [list(group["params"]) for group in inner.param_groups]
        self.is_exact = is_one_of(inner, _EXACT)
        self.idle: set[int] = set()  # the ids of the weights that the coming step must leave alone
        self.trainable: set[int] = set()  # those that have required grad in a backward since the last step
        self.missed: dict[int, int | None] = {}  # how many of its group's steps. None: all, so it has no state
        self.whole: WholeOptimizer | None = None
        self._groups: list[list[Weight]] = []
        self._numbers: dict[int, int] = {}  # by the id() of a member, that of its parameter group
        self.note_members()

    @property
    def groups(self) -> list[list[Weight]]:
        if not self._groups:
            self._groups = [[w for w in map(weight_of, group) if w] for group in self._optimizer.fp16_groups]
        return self._groups

    def note_members(self) -> None:
        self._numbers = {id(param): number for number, params in enumerate(self.members) for param in params}
        self._groups = []

    def may_join(self, weight: Weight) -> bool:
        """Whether the optimizer will take in this weight, which DeepSpeed has left out. If not, it warns."""
        optimizer = self._optimizer
        if id(weight.param) not in self._numbers or not REQUIRES_GRAD.on or not weight.numel:
            return False
        alike = weight.is_plain and weight.twins is None and weight.dtype == self.groups[0][0].dtype
        on_nvme = optimizer.swap_optimizer or optimizer.params_in_nvme_and_cpu
        if self.is_exact and alike and not on_nvme and not self.whole:
            return True
        warn_once(
            "a weight that was frozen at deepspeed.initialize now gets gradients, but is not trained, as without the "
            "plugin. That takes SGD, Adam or AdamW, no NVMe, and the dtype of the trained weights. Leave it trainable "
            "until the engine has started, and freeze it then."
        )
        return False

    def is_plain(self, group: int) -> bool:
        """Whether one step on the group's flat tensor is right."""
        uneven = self.idle or self.missed
        return not self.whole and not (
            uneven and any(w.id in self.idle or w.id in self.missed for w in self.groups[group])
        )

    def update(self, step: Callable[[], None], group: int) -> None:
        """`step` is DeepSpeed's for this group."""
        optimizer = self._optimizer
        numbers = optimizer.sub_group_to_group_id
        # 0.16 numbers only the parameter groups that have a trainable weight, and so takes another's settings.
        number = self._numbers.get(id(optimizer.fp16_groups[group][0]), numbers[group])
        with replaced(optimizer, "sub_group_to_group_id", numbers | {group: number}):
            if self.is_plain(group):
                step()
            elif self.whole:
                self.whole.update(self.groups[group], optimizer.fp32_partitioned_groups_flat[group], number, self.idle)
            else:
                self._in_runs(step, group) if self.is_exact else self._holding_still(step, group)

    def places(self, group: int) -> list[tuple[Weight, slice]]:
        """Where each weight lies in the group's flat tensors."""
        starts = itertools.accumulate((weight.shard_numel for weight in self.groups[group]), initial=0)
        return [(w, slice(start, start + w.shard_numel)) for w, start in zip(self.groups[group], starts, strict=False)]

    def states(self, group: int) -> dict[Tensor, State]:
        """With a partial offload, a second optimizer has the groups that stay on the device."""
        optimizer = self._optimizer
        stays = optimizer.offload_optimizer and optimizer.subgroup_to_device[group] != "cpu"
        return (optimizer.backup_optimizer if stays else optimizer.optimizer).state

    def state_dict(self) -> dict[str, Any]:
        """By each weight's place among all that are trained."""
        weights = list(enumerate(itertools.chain(*self.groups)))
        missed = {index: self.missed[weight.id] for index, weight in weights if weight.id in self.missed}
        whole = {index: self.whole.state_of(weight) for index, weight in weights} if self.whole else None
        return {CHECKPOINT_KEY: {"missed_steps": missed, "whole_state": whole}} if missed or whole else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ours, weights = state_dict.get(CHECKPOINT_KEY, {}), list(itertools.chain(*self.groups))
        self.missed = {weights[index].id: count for index, count in ours.get("missed_steps", {}).items()}
        if self.whole and ours.get("whole_state"):
            self.whole.load({weights[index]: state for index, state in ours["whole_state"].items()})
        elif self.whole and any(map(self._optimizer.optimizer.state.get, self._optimizer.fp32_partitioned_groups_flat)):
            self.whole.give_up("the checkpoint has its state for flat shards")
            self.whole = None

    def _in_runs(self, step: Callable[[], None], group: int) -> None:
        """Neighbours that have made equally many steps make this one together."""
        flats, states = self._optimizer.fp32_partitioned_groups_flat, self.states(group)
        master = flats[group]
        state = states[master]
        count, default = int(state.get("step", 0)), 0 if state else None
        keys = {w.id: _IDLE if w.id in self.idle else self.missed.get(w.id, default) for w in self.groups[group]}
        before = dict(state)
        for missed, run in itertools.groupby(self.places(group), lambda place: keys[place[0].id]):
            if missed == _IDLE:
                continue
            spans = [span for _, span in run]
            span = slice(spans[0].start, spans[-1].stop)
            flats[group] = part = master.detach()[span].requires_grad_()
            part.grad = master.grad[span]
            given = {} if missed is None else part_of(before, span, missed)
            states[part] = dict(given)
            try:
                step()
            finally:
                flats[group], after = master, states.pop(part)
            for key, value in after.items():
                if key == "step":
                    state[key] = value + (count + 1 - int(value))
                elif isinstance(value, Tensor) and value is not given.get(key):
                    if state.get(key) is None:
                        state[key] = value.new_zeros(master.shape)
                    state[key][span] = value
        self._count(keys, default, count, int(state.get("step", 0)) - count)

    def _count(self, keys: Iterable[int], default: int | None, count: int, advance: int) -> None:
        """The group had made `count` steps, and has now made `advance` more."""
        for key in keys:
            missed = self.missed.pop(key, default)
            if missed is None:
                missed = None if key in self.idle else count
            elif key in self.idle:
                missed += advance
            if missed != 0:
                self.missed[key] = missed

    def _holding_still(self, step: Callable[[], None], group: int) -> None:
        master = self._optimizer.fp32_partitioned_groups_flat[group].detach()
        frozen = [span for w, span in self.places(group) if w.id in self.idle and not w.param.requires_grad]
        if frozen:
            warn_once(
                f"weights were frozen during the run. {type(self._optimizer.optimizer).__name__} leaves them as they "
                "are, but goes on changing its state for them, as without the plugin. So once they are unfrozen, the "
                "result differs from torch's. Under SGD, Adam and AdamW it does not."
            )
        before = [master[span].clone() for span in frozen]
        step()
        for span, values in zip(frozen, before, strict=True):
            master[span] = values


def updates_of(optimizer: Optimizer) -> Updates:
    if "_zero_patch_updates" not in vars(optimizer):  # It is from before the core started.
        updates = optimizer._zero_patch_updates = Updates(optimizer, optimizer.optimizer)
        for group, params in enumerate(optimizer.fp16_groups):
            updates.members[optimizer.sub_group_to_group_id[group]] += params
        updates.note_members()
    return optimizer._zero_patch_updates


def part_of(state: State, span: slice, missed: int) -> State:
    """A flat tensor's state, for the weights in `span` that have missed so many of its steps."""
    parts = {key: value[span] for key, value in state.items() if key != "step" and isinstance(value, Tensor)}
    return state | parts | ({"step": state["step"] - missed} if "step" in state else {})
