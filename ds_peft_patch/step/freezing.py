"""`requires_grad` that changes during a run. DeepSpeed decides once what it trains, and lays out its buffers for that.

When a weight that it has left out gets a gradient, we have it lay them out again. They are then as if the weight had
been trainable from the start, and so are the checkpoints.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ds_peft_patch.errors import warn_once
from ds_peft_patch.patches import REQUIRES_GRAD
from ds_peft_patch.step.updates import State, Updates, part_of, updates_of
from ds_peft_patch.upstream import DeepSpeedEngine, Optimizer
from ds_peft_patch.weights import Weight, Weights, placeholders, weight_of, weights_among

if TYPE_CHECKING:
    from ds_peft_patch.step.engine import Engine
    from ds_peft_patch.step.gradients import Gradients

# What DeepSpeed's setup adds to, and what `offload_states` sizes once.
_TABLES = (
    "fp16_groups", "fp16_partitioned_groups", "fp16_partitioned_groups_flat", "fp16_partitioned_groups_flat_numel",
    "fp16_partitioned_groups_flat_id", "param_groups_fp16_flat_cpu_memory", "fp32_partitioned_groups_flat",
    "next_swappable_fp32_partitioned_groups", "groups_padding", "sub_group_to_group_id", "sub_group_process_groups",
    "sub_group_partition_counts", "grad_position", "averaged_gradients", "norm_for_param_grads", "_deferred_grad_scale",
)  # fmt: skip
_SIZED = ("hp_params_pin_buffers", "lp_param_contiguous_pin_buffer", "lp_grad_partitions_flat_pin_buffers")


def note_backward(engine: Engine, deepspeed: DeepSpeedEngine) -> None:
    """The script may have changed what is trained since the last one."""
    optimizer, updates = deepspeed.optimizer, updates_of(deepspeed.optimizer)
    if not REQUIRES_GRAD.on:
        return
    note_added_groups(engine, optimizer)
    if not engine.gradients:
        with placeholders():
            trainable = {w.id for w in weights_among(itertools.chain(*updates.members)) if w.param.requires_grad}
            trained = {w.id for w in itertools.chain(*updates.groups)}
            updates.trainable |= {w.id for w in itertools.chain(*updates.groups) if w.param.requires_grad}
        if trainable - trained:
            warn_once(
                "a weight that was frozen at deepspeed.initialize now requires grad, but this engine cannot train it. "
                "Leave it trainable until the engine has started, and freeze it then."
            )


def note_added_groups(engine: Engine, optimizer: Optimizer) -> None:
    """`add_param_group` leaves the parameters themselves in the user's optimizer."""
    updates, groups = updates_of(optimizer), optimizer.optimizer.param_groups
    if REQUIRES_GRAD.on and engine.gradients and any(weights_among(group["params"]) for group in groups):
        updates.members += [[] for _ in groups[len(updates.members) :]]
        for members, group in zip(updates.members, groups, strict=True):
            members += [param for param in group["params"] if weight_of(param)]
            group["params"] = [param for param in group["params"] if not weight_of(param)]
        updates.note_members()


def stepped(engine: Engine, optimizer: Optimizer) -> list[Weight]:
    """The weights that the coming step may change."""
    return [*itertools.chain(*updates_of(optimizer).groups), *_joining(engine.gradients)]


def before_step(engine: Engine, optimizer: Optimizer) -> bool:
    """Returns whether the shards have moved."""
    updates, gradients = updates_of(optimizer), engine.gradients
    if (joining := _joining(gradients)) and gradients:
        _take_in(optimizer, gradients, joining)
    active = gradients.accumulation.present if gradients else updates.trainable
    known = REQUIRES_GRAD.on and (gradients or active)
    updates.idle = {weight.id for weight in itertools.chain(*updates.groups)} - active if known else set()
    updates.trainable = set()
    return bool(joining)


@contextmanager
def as_in_checkpoint(engine: Engine, checkpoint: dict[str, Any]) -> Iterator[None]:
    """While DeepSpeed loads the model's part of one. It looks there for the values of all that are frozen."""
    deepspeed, gradients = engine.deepspeed(), engine.gradients
    assert deepspeed and gradients
    names = {name for group in checkpoint.get("param_shapes") or () for name in group}
    trained = weights_among(param for param, name in deepspeed.param_names.items() if name in names)
    take_in(engine, could_take_in(engine, trained))
    with _trainable(weight for weight in trained if weight.id in gradients.reducer.trained):
        yield


def could_take_in(engine: Engine, weights: Iterable[Weight]) -> list[Weight]:
    """Those that DeepSpeed has left out, and that the user's optimizer has."""
    gradients = engine.gradients
    return [w for w in weights if w.id not in gradients.reducer.trained and gradients.takes(w)] if gradients else []


def take_in(engine: Engine, weights: Collection[Weight]) -> None:
    if weights and engine.gradients and (deepspeed := engine.deepspeed()):
        _take_in(deepspeed.optimizer, engine.gradients, weights)


def _joining(gradients: Gradients | None) -> list[Weight]:
    late = gradients.reducer.late.keys() & gradients.accumulation.present if gradients else ()
    return [Weights.current.by_id[key] for key in sorted(late)]


def _take_in(optimizer: Optimizer, gradients: Gradients, joining: Collection[Weight]) -> None:
    updates, shards = updates_of(optimizer), dict(gradients.reducer.shards())
    before = {weight: parts for group in range(len(updates.groups)) for weight, parts in _parts(optimizer, group)}
    for group, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        updates.states(group).pop(master, None)
    with placeholders(), gradients.channel.agreed():
        _lay_out(optimizer, updates, {*before, *joining})
    gradients.reducer.lay_out()
    with torch.no_grad():
        for key, shard in gradients.reducer.shards().items():
            if key in shards:
                shard.copy_(shards[key])
        for group in range(len(updates.groups)):
            _restore(optimizer, group, before)


def _lay_out(optimizer: Optimizer, updates: Updates, weights: set[Weight]) -> None:
    for name in vars(optimizer).keys() & _TABLES:
        setattr(optimizer, name, type(getattr(optimizer, name))())
    for name in vars(optimizer).keys() & _SIZED:
        delattr(optimizer, name)
    for group, members in zip(optimizer.optimizer.param_groups, updates.members, strict=True):
        group["params"] = [param for param in members if weight_of(param) in weights]
    with _trainable(weights):
        optimizer.trainable_param_groups = optimizer._get_trainable_parameter_groups()
    optimizer._create_fp16_partitions_with_defragmentation(optimizer.trainable_param_groups)
    optimizer._setup_for_real_optimizer()
    optimizer.set_grad_positions()
    optimizer._params_with_grad_partition = None
    for weight in weights:
        optimizer.param_dict[optimizer.get_param_id(weight.param)] = weight.param
    updates.note_members()


def _parts(optimizer: Optimizer, group: int) -> Iterator[tuple[Weight, tuple[Tensor, State]]]:
    """Each weight's slice of the master, and its state as if it were a parameter of its own."""
    updates, master = updates_of(optimizer), optimizer.fp32_partitioned_groups_flat[group]
    state = updates.states(group).get(master, {})
    for weight, span in updates.places(group):
        missed = updates.missed.pop(weight.id, 0)
        yield weight, (master.detach()[span], {} if missed is None else part_of(state, span, missed))


def _restore(optimizer: Optimizer, group: int, before: dict[Weight, tuple[Tensor, State]]) -> None:
    updates, master = updates_of(optimizer), optimizer.fp32_partitioned_groups_flat[group]
    states = {weight: before[weight][1] if weight in before else {} for weight in updates.groups[group]}
    flat = updates.states(group)[master]
    if counts := [state["step"] for state in states.values() if "step" in state]:
        flat["step"] = max(counts)
    for weight, span in updates.places(group):
        if weight in before:
            master[span] = before[weight][0]
        for key, value in states[weight].items():
            if key != "step" and isinstance(value, Tensor):
                if key not in flat:
                    flat[key] = value.new_zeros(master.shape, device=master.device)
                flat[key][span] = value
        if missed := int(flat["step"] - states[weight]["step"]) if "step" in states[weight] else 0:
            updates.missed[weight.id] = missed
        elif not states[weight] and any(states.values()):
            updates.missed[weight.id] = None


@contextmanager
def _trainable(weights: Iterable[Weight]) -> Iterator[None]:
    frozen = [weight.param for weight in weights if not weight.param.requires_grad]
    for param in frozen:
        param.requires_grad = True
    try:
        yield
    finally:
        for param in frozen:
            param.requires_grad = False
