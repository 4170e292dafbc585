"""DeepSpeed's `GatheredParameters`, made safe to nest, to write in and to enter alone."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

import torch.distributed as dist

from ds_peft_patch.patches import GATHER_CONTEXT
from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.upstream import GATHERED, GatheredParameters
from ds_peft_patch.weights import gather, partials, storing, transfer, write
from ds_peft_patch.weights.finding import weights_among
from ds_peft_patch.weights.state import Weights, thread
from ds_peft_patch.weights.weight import Hold, Weight, placeholders
from ds_peft_patch.wrapping import Call, replaced

_ENTERING = "entering GatheredParameters"
_CHANGING = "changing weights inside GatheredParameters"


class _Entry(NamedTuple):
    weights: list[Weight]
    outer: set[Weight]  # those that stay whole at its end
    hold: Hold  # MODIFIER only if all ranks are in it
    undo: ExitStack


@GATHER_CONTEXT.wraps(f"{GATHERED}.__enter__")
def _enter(call: Call[None], context: GatheredParameters, /) -> None:
    """Leave to DeepSpeed only what is not held already: nested, it raises on 0.20 and empties the parameter on 0.16."""
    if not context.enabled:
        return call()
    weights = weights_among(context.params)
    with ExitStack() as undo:
        undo.callback(setattr, context, "params", context.params)
        undo.enter_context(gather.engines_kept_out(weights, _ENTERING))
        whole = [weight for weight in weights if weight.await_whole()]
        write.keep_pointer_writes(weights)
        stores = _meet(weights, modifies=context.src_rank is not None) and context.src_rank is not None
        # An engine needs the same weights gathered on all ranks, and this one may be on its own.
        outer = {weight for weight in whole if {*weight.holds} - {Hold.ALL_GATHER} or (weight.engine and not stores)}
        context.params = [weight.param for weight in weights if weight not in outer]
        if context.params:
            with transfer.channel_of(weights[0]).agreed(), placeholders():
                call()
        hold = Hold.MODIFIER if stores else Hold.CONTEXT
        context._zero_patch = _Entry(weights, outer, hold, undo.pop_all())
    for weight in weights:
        weight.hold(hold)
    if stores:
        thread.deferred.append([])
    return None


@GATHER_CONTEXT.wraps(f"{GATHERED}.__exit__")
def _leave(call: Call[None], context: GatheredParameters, /) -> None:
    """DeepSpeed's own write misses the optimizer's master, so the next step would undo it."""
    if "_zero_patch" not in vars(context):
        return call()
    entry: _Entry = context.__dict__.pop("_zero_patch")
    with entry.undo as stack:
        if entry.hold is Hold.MODIFIER:
            return _store(call, context, entry)
        suspect = context.src_rank is not None and entry.weights[0].interceptor is None
        stack.enter_context(replaced(context, "src_rank", None))
        if context.params:
            stack.callback(call)
        for weight in entry.weights:
            stack.callback(weight.let_go, Hold.CONTEXT)
        if not vars(context).get("_param_versions"):  # That is DeepSpeed's own check, which raises on such a write.
            write.keep_read_only_changes(entry.weights, suspect=suspect)
        for weight in write.unstored(entry.weights):
            weight.written, weight.merged = False, None
    return None


def _meet(weights: list[Weight], *, modifies: bool) -> bool:
    """Whether all ranks are entering. The weights are whole on return, unless DeepSpeed can gather them."""
    missing = [weight for weight in weights if not weight.await_whole()]
    channel, *others = transfer.by_channel(weights)
    if others or not (missing or modifies):
        return True
    kept = gather.copies_of_kept(missing)
    amount = digest([(weight.id, weight.id in kept) for weight in missing])
    if modifies:
        reply = channel.write(_ENTERING, "enter", [weight.id for weight in weights], amount=amount, optional=True)
    else:
        reply = gather.request(channel, missing, _ENTERING, "enter", amount, patient=True)
    if not reply.agreed or len(set(reply.amounts)) > 1:
        kept.clear()
        for weight, value in zip(missing, gather.fetch(missing, _ENTERING, reply.values), strict=True):
            weight.fill(value)
    for weight in [weight for weight in missing if weight.id in kept]:
        weight.fill(kept[weight.id])
    return reply.agreed


def _store(call: Call[None], context: GatheredParameters, entry: _Entry) -> None:
    """The end of a context that has a modifier rank."""
    deferred, channel = thread.deferred.pop(), transfer.channel_of(entry.weights[0])
    for weight in [*entry.weights, *deferred]:
        weight.written, weight.merged = False, None
        weight.let_go(Hold.MODIFIER)
    with write.changing(entry.weights):
        ids = [weight.id for weight in entry.weights]
        notes = channel.write(_CHANGING, "leave", ids, note=[weight.id for weight in deferred]).notes
        with channel.agreed():
            _store_deferred(deferred, notes)
            for weight in write.unstored(weight for weight in entry.weights if weight in entry.outer):
                dist.broadcast(weight.data, context.src_rank, group=weight.group)
                storing.store(weight, weight.data)
            if context.params:
                with placeholders(entry.weights):
                    call()
        for weight in entry.weights:
            if weight not in entry.outer and weight.is_plain:  # Otherwise the next optimizer step undoes the write.
                storing.shard_changed(weight, keep_precision=True)


def _store_deferred(mine: list[Weight], notes: dict[int, list[int]]) -> None:
    """transformers initializes a module on rank 0 with only its own weights gathered, and may set its children's."""
    weights = [Weights.current.by_id[key] for key in sorted({key for keys in notes.values() for key in keys})]
    values = {weight: weight.data if weight in mine else weight.data.new_empty(weight.shape) for weight in weights}
    write.commit(
        values, _CHANGING, [partials.fingerprint(weight.data) if weight in mine else None for weight in weights]
    )
    for weight in mine:
        if not weight.users:
            weight.release()
