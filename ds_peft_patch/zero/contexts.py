"""DeepSpeed's own gathers: `GatheredParameters` made safe to nest, and the multi-parameter gather of 0.16 repaired."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.ranks import channels
from ds_peft_patch.zero import shards, transfer, writes


def gathered_parameters(params: Any, modifier_rank: int | None, fwd_module: Any) -> Any:
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(params, modifier_rank=modifier_rank, fwd_module=fwd_module)


def enter(context: Any, original: Callable[[Any], Any]) -> Any:
    """Leave to DeepSpeed only what is not held already: nested, it raises on 0.20 and empties the parameter on 0.16."""
    if not context.enabled:
        return original(context)
    everything = context.params
    outer = [p for p in everything if shards.is_gathered(p) and (shards.record(p).holds or shards.record(p).contexts)]
    outer_ids = set(map(id, outer))
    context.params = [param for param in everything if id(param) not in outer_ids]
    try:
        result = original(context) if context.params else None
    except BaseException:
        context.params = everything
        raise
    context._zero_patch = (everything, outer)
    for param in everything:
        shards.record(param).contexts.append(context.src_rank is not None)
    return result


def leave(context: Any, original: Callable[..., Any], *error: Any) -> Any:
    if "_zero_patch" not in vars(context):
        return original(context, *error)
    everything, outer = vars(context).pop("_zero_patch")
    own = context.params
    for param in everything:
        shards.record(param).contexts.pop()
    try:
        if context.src_rank is None:
            return original(context, *error) if own else None
        channels.before_collective(shards.group_of(everything[0]))
        with channels.changing_shards():
            for param in writes.uncommitted(outer):
                dist.broadcast(param.data, context.src_rank, group=shards.group_of(param))
                writes.store(param, param.data)
            result = original(context, *error) if own else None
            for param in own:  # Otherwise the next optimizer step undoes the write.
                if not shards.oddity(param):
                    writes.after_write(param, shards.local(param), if_changed=True)
            transfer.note_write()
        return result
    finally:
        context.params = everything


def gather_completely(
    gather: Callable[..., None], init: Any, params: Sequence[Tensor], *args: Any, **kwargs: Any
) -> None:
    """0.16 waits only for the last transfer, which gloo may finish first, and gives all the first one's dtype."""
    risky = shards.compute_device().type == "cpu" or len({param.ds_tensor.dtype for param in params}) > 1
    for batch in [[param] for param in params] if risky and _waits_for_last_only(gather) else [params]:
        gather(init, batch, *args, **kwargs)


@functools.cache
def _waits_for_last_only(gather: Callable[..., None]) -> bool:
    try:
        return "launch_handles[-1].wait()" in inspect.getsource(gather)
    except OSError:
        return True
