"""Which of an engine's modules are fetched as blocks, and how they share the user's memory budget with the rest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from ds_peft_patch.architectures import registry
from ds_peft_patch.engine import hooks
from ds_peft_patch.runner.fetcher import Block
from ds_peft_patch.weights.finding import modules_under, sharded_among, sharded_in
from ds_peft_patch.weights.param import ShardedParam

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload


class Layout(NamedTuple):
    blocks: dict[nn.Module, list[ShardedParam]]
    room: int = 0  # elements of blocks that may be kept for later
    # DeepSpeed no longer sees the blocks between the embedding and the head, and would keep both for the whole step.
    restrains_deepspeed: bool = False


def layout_of(offload: DeepSpeedZeRoOffload) -> Layout:
    weights = sharded_in(offload.module)
    if _gathers_in_its_own_way(offload, weights):
        return Layout({})
    budget = offload._max_available_parameters_in_numel - sum(w.numel for w in weights if w.param.ds_persist)
    blocks = dict(_blocks_under(offload.module, budget // 2, frozenset()))
    inside = {weight for members in blocks.values() for weight in members}
    outside = [weight.numel for weight in weights if weight not in inside and not weight.param.ds_persist]
    crowded = sum(outside) + 2 * max(map(_size, blocks.values()), default=0) > budget
    if not blocks or (crowded and sum(outside) > sum(weight.numel for weight in inside)):
        return Layout({})
    room = budget - (max(outside) if crowded else sum(outside))
    return Layout(blocks, max(min(room, offload._max_reuse_distance_in_numel), 0), crowded)


def _gathers_in_its_own_way(offload: DeepSpeedZeRoOffload, weights: list[ShardedParam]) -> bool:
    """ZeRO++, ZenFlow, Reflow, SuperOffload, and torch autocast, which sends weights in a lower precision."""
    if offload._zero_patch.has_foreign_step:
        return True
    if offload.zero_param_parallel_group or offload.zero_quantized_weights or getattr(offload, "zenflow", False):
        return True
    return any("comm_dtype" in vars(w.param) or w.param.ds_zero_param_process_group for w in weights)


def _blocks_under(
    module: nn.Module, limit: int, names: frozenset[str], *, wanted: bool = False, in_model: bool = False
) -> Iterator[tuple[nn.Module, list[ShardedParam]]]:
    """The outermost modules that are named as blocks, or their parts where they exceed `limit` elements."""
    wanted = wanted or registry.is_block(type(module)) or type(module).__name__ in names
    if wanted and hooks.is_callable(module) and hooks.is_hooked(module):
        parts = modules_under([module])
        # DeepSpeed's "external" parameters are those that a module reads from elsewhere.
        tables = [table for part in parts for table in (part._parameters, vars(part).get("_external_params", {}))]
        weights = sharded_among(param for table in tables for param in table.values())
        if weights and _size(weights) <= limit and Block.is_possible(weights) and not any(map(hooks.is_model, parts)):
            yield module, weights
            return
    names, in_model = names.union(registry.declared_blocks(module)), in_model or hooks.is_model(module)
    for child in module.children():
        # Some transformers and diffusers models name no blocks, but all keep theirs in lists.
        listed = in_model and isinstance(module, nn.ModuleList) and bool(child._modules)
        yield from _blocks_under(child, limit, names, wanted=wanted or listed, in_model=in_model)


def _size(weights: list[ShardedParam]) -> int:
    return sum(weight.numel for weight in weights if not weight.param.ds_persist)
