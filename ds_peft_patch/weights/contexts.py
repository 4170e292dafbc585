"""DeepSpeed's `GatheredParameters`, made safe to nest and to write in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import write
from ds_peft_patch.weights.param import ShardedParam, sharded_among, sharded_in
from ds_peft_patch.wrapping import Call

if TYPE_CHECKING:
    from deepspeed.runtime.zero import GatheredParameters


def gather_if_partitioned(
    call: Call[AbstractContextManager[None]],
    param: Tensor | Iterator[Tensor],
    modifier_rank: int | None,
    fwd_module: nn.Module | None,
) -> AbstractContextManager[None]:
    """For a library's own helper, which decides by a global flag."""
    from deepspeed.runtime.zero import GatheredParameters

    params = list(param) if isinstance(param, Iterator) else param
    if not sharded_in(params):
        return call(param=params)
    return GatheredParameters(params, modifier_rank=modifier_rank, fwd_module=fwd_module)


def enter(call: Call[None], context: GatheredParameters) -> None:
    """Leave to DeepSpeed only what is not held already: nested, it raises on 0.20 and empties the parameter on 0.16."""
    if not context.enabled:
        return call()
    everything, weights = context.params, sharded_among(context.params)
    outer = {weight for weight in weights if (weight.holds or weight.contexts) and weight.is_gathered}
    context.params = [weight.param for weight in weights if weight not in outer]
    try:
        if context.params:
            call()
    except BaseException:
        context.params = everything
        raise
    context._zero_patch = (weights, outer)
    for weight in weights:
        weight.contexts.append(context.src_rank is not None)
    return None


def leave(call: Call[None], context: GatheredParameters) -> None:
    if "_zero_patch" not in vars(context):
        return call()
    weights: list[ShardedParam]
    weights, outer = vars(context).pop("_zero_patch")
    for weight in weights:
        weight.contexts.pop()

    def store() -> None:
        for weight in write.unstored(weight for weight in weights if weight in outer):
            dist.broadcast(weight.data, context.src_rank, group=weight.group)
            weight.store(weight.data)
        if context.params:
            call()
        for weight in weights:
            if weight not in outer and weight.is_plain:  # Otherwise the next optimizer step undoes the write.
                weight.shard_changed(maybe=True)

    try:
        if context.src_rank is not None:
            if channel := runtime.channels_by_group.get(weights[0].group):
                channel.before_collective()
            write.by_deepspeed(Call(store, (), {}))
        elif context.params:
            call()
    finally:
        context.params = [weight.param for weight in weights]
    return None
