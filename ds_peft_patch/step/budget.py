"""What `stage3_max_live_parameters` is spent on. A model's passes come first, and what is left keeps weights whole.

The *resident* weights of an engine are kept from step to step. Engines that train choose theirs first, then the other
engines, and then the models that have none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ds_peft_patch.activity import label
from ds_peft_patch.patches import BLOCK_FETCH
from ds_peft_patch.step.blocks import Block, transient_numel
from ds_peft_patch.upstream import OFFLOAD, OPTIMIZER, Offload
from ds_peft_patch.weights import Weight, cache, gather, streams, transfer, weights_among, weights_in
from ds_peft_patch.wrapping import Call, T, wrapped

_BATCH = 1 << 25  # elements of resident weights that are gathered at once


@dataclass
class Plan:
    """All numbers count elements."""

    blocks: dict[nn.Module, Block] = field(default_factory=dict)
    resident: list[Weight] = field(default_factory=list)
    room: int = 0  # for blocks that move: those in use, and those that forward leaves to backward
    slack: int = 0  # what is free once the resident weights are whole
    persistent: list[Weight] = field(default_factory=list)  # those that we gather for DeepSpeed after a step
    claim: int = 0  # the most that the engine has whole at any time
    is_tight: bool = False  # whether DeepSpeed must keep nothing outside the blocks that it is not using


def plan(offload: Offload, blocks: dict[nn.Module, Block], taken: int) -> Plan:
    """`taken` is what other engines have claimed."""
    weights, reuse = weights_in(offload.module), offload._max_reuse_distance_in_numel
    total = transient_numel(weights)
    persistent = sum(weight.numel for weight in weights) - total
    budget = offload._max_available_parameters_in_numel - persistent
    inside = {weight for block in blocks.values() for weight in block.weights}
    outside = [weight for weight in weights if weight not in inside]
    pair = 2 * max((transient_numel(block.weights) for block in blocks.values()), default=0)
    crowded = transient_numel(outside) + pair > budget
    if crowded and transient_numel(outside) > sum(weight.numel for weight in inside):
        blocks, outside, pair = {}, weights, 0
    units = [(block, block.weights) for block in blocks.values()]
    loose = [(None, [weight]) for weight in outside if _can_be_kept(weight)]
    if (are_free := all(map(is_its_shard, weights))) or total <= min(budget - taken, reuse):
        chosen, reserved = [*loose, *units], 0
    elif not crowded:
        chosen, reserved = _within(loose, min(budget - taken - pair, reuse)), transient_numel(outside)
        chosen += _within(units, min(budget - taken - pair - reserved, reuse - _numel(chosen)))
    else:
        reserved = _largest_module(offload.module, outside) * (1 if blocks else 2)
        reserved += 0 if blocks else offload._prefetch_bucket_sz
        chosen = _within(units if blocks else loose, min(budget - taken - pair - reserved, reuse))
    kept = {block for block, _ in chosen}
    for block in blocks.values():
        block.is_resident = block in kept
    resident = sorted({weight for _, part in chosen for weight in part}, key=lambda weight: weight.id)
    room = min(budget - taken - reserved - _numel(unit for unit in chosen if unit[0]), reuse - _numel(chosen))
    claim = 0 if are_free else min(to_keep_all(weights), persistent + budget)
    slack = min(claim - persistent, budget - taken) - transient_numel(resident)
    tight = crowded and bool(blocks or resident) and len(resident) < len(weights)
    small = [weight for weight in weights if weight.is_persistent and _can_be_kept(weight) and not is_its_shard(weight)]
    return Plan(blocks, resident, max(room, 0), max(slack, 0), small, claim, tight)


def to_keep_all(weights: Sequence[Weight]) -> int:
    """With room for the small trained weights to travel together after a step."""
    small = [weight for weight in weights if weight.optimizer and weight.nbytes < transfer.OWN_TRANSFER]
    return sum(weight.numel for weight in weights) + sum(weight.shard_numel * weight.group.size() for weight in small)


def bring(weights: Sequence[Weight], what: str, slack: int) -> dict[int, Tensor]:
    """The kept copies of those that are released, by id. What any rank lacks is gathered, and kept."""
    values, stale = confirm(weights, what, patient=True)
    # A batch takes twice its size for a moment. That comes out of the room for the later ones.
    room = slack + sum(weight.numel for weight in stale)
    while stale:
        batch = next(transfer.batches(((weight, weight.numel) for weight in stale), min(room // 2, _BATCH) or 1))
        stale, room = stale[len(batch) :], room - sum(weight.numel for weight in batch)
        with label("gather_resident"):
            gathered = list(map(shard_as_whole, batch)) if all(map(is_its_shard, batch)) else gather.fetch(batch, what)
        for weight, value in zip(batch, gathered, strict=True):
            cache.keep(weight, value)
            values[weight.id] = value
    return values


def confirm(weights: Sequence[Weight], what: str, *, patient: bool = False) -> tuple[dict[int, Tensor], list[Weight]]:
    """Of the released ones: the copies that are current on all ranks that are here, and the other weights."""
    released = [weight for weight in weights if not weight.await_whole()]
    values = {weight.id: value for weight in released if (value := cache.current(weight)) is not None}

    def lacking(among: Sequence[Weight]) -> list[Weight]:
        return [weight for weight in among if weight.id not in values] if len(values) < len(released) else []

    for channel, shared in transfer.by_channel(released).items():
        missing = [weight.id for weight in lacking(shared)]
        for ids in channel.together(what, ("kept", weights[0].id), missing, patient=patient).notes.values():
            for key in values.keys() & ids:
                del values[key]
    cache.drop(stale := lacking(released))
    return values, stale


def is_its_shard(weight: Weight) -> bool:
    """In a job of one rank, having it whole takes no memory."""
    return weight.group.size() == 1 and weight.is_plain and weight.padded_shard.device == weight.device


def shard_as_whole(weight: Weight) -> Tensor:
    with torch.inference_mode(False):
        return weight.shard.view(weight.shape)


@BLOCK_FETCH.wraps(f"{OFFLOAD}.empty_partition_cache")
@BLOCK_FETCH.wraps(f"{OPTIMIZER}.offload_states")
@BLOCK_FETCH.wraps("torch:cuda.empty_cache")
@BLOCK_FETCH.wraps("torch:accelerator.empty_cache", optional=True)
def _give_back(call: Call[T]) -> T:
    """Programs make these calls to hand the device to something else, such as vLLM."""
    cache.drop_all()
    return call()


@BLOCK_FETCH.installs("deepspeed")
@contextmanager
def _keeping_weights() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(cache.stop_watching)
        kind = type(streams.accelerator())
        stack.enter_context(wrapped(kind, "empty_cache", lambda original, *args: _give_back(Call(original, args, {}))))
        yield


Unit = tuple[Block | None, list[Weight]]


def _within(units: Sequence[Unit], room: int) -> list[Unit]:
    """The frozen first: to keep one saves two gathers in a step, and to keep a trained one saves one."""
    chosen = []
    for unit in sorted(units, key=lambda unit: all(weight.optimizer for weight in unit[1])):
        if (numel := transient_numel(unit[1])) <= room and room > 0:
            chosen.append(unit)
            room -= numel
    return chosen


def _numel(units: Iterable[Unit]) -> int:
    return transient_numel({weight for _, weights in units for weight in weights})


def _can_be_kept(weight: Weight) -> bool:
    return weight.is_plain and weight.dtype == weight.padded_shard.dtype


def _largest_module(root: nn.Module, weights: Sequence[Weight]) -> int:
    """Of those that DeepSpeed gathers at once."""
    wanted = set(weights)
    params = (module.parameters(recurse=bool(getattr(module, "_z3_leaf", False))) for module in root.modules())
    return max(transient_numel(wanted.intersection(weights_among(each))) for each in params)
