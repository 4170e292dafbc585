"""DeepSpeed's `GatheredParameters`, made safe to nest, to write in and to enter alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather, transfer, write
from ds_peft_patch.weights.finding import sharded_among, sharded_in
from ds_peft_patch.weights.param import ShardedParam, seeing_placeholders
from ds_peft_patch.wrapping import Call, replaced

if TYPE_CHECKING:
    from deepspeed.runtime.zero import GatheredParameters

_ENTERING = "entering GatheredParameters"
_CHANGING = "changing weights inside GatheredParameters"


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


class _Entry(NamedTuple):
    weights: list[ShardedParam]
    outer: set[ShardedParam]  # those that stay gathered at its end
    stores: bool  # whether it has a modifier rank, and all ranks are in it
    undo: ExitStack


def enter(call: Call[None], context: GatheredParameters) -> None:
    """Leave to DeepSpeed only what is not held already: nested, it raises on 0.20 and empties the parameter on 0.16."""
    if not context.enabled:
        return call()
    weights = sharded_among(context.params)
    with ExitStack() as undo:
        undo.callback(setattr, context, "params", context.params)
        undo.enter_context(gather.engines_kept_out(weights, _ENTERING))
        whole = [weight for weight in weights if weight.is_gathered]
        write.keep_pointer_writes(weights)
        stores = _meet(weights, modifies=context.src_rank is not None) and context.src_rank is not None
        # An engine needs the same weights gathered on all ranks, and this one may be on its own.
        outer = {weight for weight in whole if weight.holds or weight.contexts or (weight.engine and not stores)}
        context.params = [weight.param for weight in weights if weight not in outer]
        if context.params:
            with transfer.channel_of(weights[0]).agreed(), seeing_placeholders():
                call()
        entry = context._zero_patch = _Entry(weights, outer, stores, undo.pop_all())
    for weight in weights:
        weight.enter_context(stores=entry.stores)
    if entry.stores:
        runtime.thread.deferred.append([])
    return None


def leave(call: Call[None], context: GatheredParameters) -> None:
    if "_zero_patch" not in vars(context):
        return call()
    entry: _Entry = vars(context).pop("_zero_patch")
    with entry.undo as stack:
        if entry.stores:
            return _store(call, context, entry)
        suspect = context.src_rank is not None and entry.weights[0].interceptor is None
        stack.enter_context(replaced(context, "src_rank", None))
        if context.params:
            stack.callback(call)
        for weight in entry.weights:
            stack.callback(weight.leave_context)
        if not vars(context).get("_param_versions"):  # That is DeepSpeed's own check, which raises on such a write.
            write.keep_changes(write.unstored(entry.weights), _CHANGING, suspect=suspect)
        for weight in write.unstored(entry.weights):
            weight.written = False
    return None


def _meet(weights: list[ShardedParam], *, modifies: bool) -> bool:
    """Whether all ranks are entering. The weights are whole on return, unless DeepSpeed can gather them."""
    missing = [weight for weight in weights if not weight.is_gathered]
    channel, *others = transfer.by_channel(weights)
    if others or not (missing or modifies):
        return True
    if modifies:
        amount = digest([weight.id for weight in missing])
        reply = channel.write(_ENTERING, "enter", [weight.id for weight in weights], amount=amount, optional=True)
    else:
        reply = gather.request(channel, missing, _ENTERING, "enter", patient=True)
    if not reply.agreed or len(set(reply.amounts)) > 1:
        for weight, value in zip(missing, gather.fetch(missing, _ENTERING, reply.values), strict=True):
            weight.fill(value)
    return reply.agreed


def _store(call: Call[None], context: GatheredParameters, entry: _Entry) -> None:
    """The end of a context that has a modifier rank."""
    deferred, channel = runtime.thread.deferred.pop(), transfer.channel_of(entry.weights[0])
    for weight in [*entry.weights, *deferred]:
        weight.written = False
        weight.leave_context()
    with write.changing(entry.weights):
        ids = [weight.id for weight in entry.weights]
        notes = channel.write(_CHANGING, "leave", ids, note=[weight.id for weight in deferred]).notes
        with channel.agreed():
            _store_deferred(notes, channel)
            for weight in write.unstored(weight for weight in entry.weights if weight in entry.outer):
                dist.broadcast(weight.data, context.src_rank, group=weight.group)
                weight.store(weight.data)
            if context.params:
                with seeing_placeholders():
                    call()
        for weight in entry.weights:
            if weight not in entry.outer and weight.is_plain:  # Otherwise the next optimizer step undoes the write.
                weight.shard_changed(keep_precision=True)


def _store_deferred(notes: dict[int, list[int]], channel: Channel) -> None:
    """transformers initializes a module on rank 0 with only its own weights gathered, and may set its children's."""
    for key in sorted({key for keys in notes.values() for key in keys}):
        weight, source = runtime.weights[key], min(rank for rank, keys in notes.items() if key in keys)
        mine = key in notes[channel.rank]
        value = weight.data if mine else weight.data.new_empty(weight.shape)
        with channel.watched(_CHANGING):
            transfer.broadcast([value], source, weight)
        weight.store(value, keep_precision=True)
        if mine and not weight.in_use:
            weight.release()
