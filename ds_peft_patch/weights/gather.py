"""Whole values of partitioned weights. Any rank may read at any time, alone or with the others."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ds_peft_patch import activity
from ds_peft_patch.errors import UnsupportedError, logger
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.ranks.stacks import doing, in_backward, is_bystander
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.alias import Alias, source_of
from ds_peft_patch.weights.device import make_current
from ds_peft_patch.weights.finding import sharded, sharded_among
from ds_peft_patch.weights.param import ShardedParam, raw, untracked

StateDict = dict[str, Any]  # tensors, and whatever a module's get_extra_state returns
Device: TypeAlias = torch.device | str | None


def request(
    channel: Channel, weights: Sequence[ShardedParam], what: str, method: str, amount: int = 0, *, patient: bool = False
) -> Reply:
    """Ask for `weights`. If all ranks agree on them and on `method`, the caller must now gather by that method."""
    ids = sorted(weight.id for weight in weights)
    if logger.isEnabledFor(logging.DEBUG):
        size = f"{len(ids)} weight(s), {sum(weight.nbytes for weight in weights):,} bytes"
        logger.debug("ds_peft_patch: rank %s gathers %s: %s", runtime.rank, size, doing(what))
    # Serving the rank that is furthest behind lets it catch up. Backward runs from the last weight to the first.
    order = (1 << 40) - ids[-1] if in_backward() else ids[0]
    return channel.read(what, method, ids, order=order, amount=amount, patient=patient)


def fetch(
    weights: Sequence[ShardedParam], what: str, served: Mapping[int, Tensor] | None = None, device: Device = None
) -> list[Tensor]:
    """Values rebuilt from the shards. `served` holds those that an earlier request has already brought."""
    values = dict(served or {})
    if runtime.exposed:  # Compiled code may have written to these.
        values |= {weight.id: runtime.exposed[weight][0].clone() for weight in weights if weight in runtime.exposed}
    for channel, shared in transfer.by_channel(weights).items():
        while missing := [weight for weight in shared if weight.id not in values]:
            values |= _fetch_some(channel, missing, what)
    with torch.inference_mode(False):
        return [values[weight.id].to(device or weight.device, weight.dtype) for weight in weights]


def _fetch_some(channel: Channel, weights: Sequence[ShardedParam], what: str) -> dict[int, Tensor]:
    alone = channel.transport and is_bystander()  # Such a read is never agreed, and so needs no room on the device.
    plain = transfer.Gather([weight for weight in weights if weight.is_plain and not alone], channel)
    if not (reply := request(channel, weights, what, "read")).agreed:
        return reply.values
    with channel.agreed(), channel.watched(what):
        plain.start()
        values = plain.values()
        return values | {w.id: w.gather_through_deepspeed() for w in weights if w.id not in values}


def read(weights: Sequence[ShardedParam], what: str, device: Device = None) -> list[Tensor]:
    """Whole values, with no communication for what is gathered already. It changes no parameter's state.

    They are on `device`, or on each weight's own.
    """
    beside = is_bystander()
    with pinned(weights if beside else [], what):
        if beside:
            _refuse_second_step(weights)
        copies = {weight: copy for weight in weights if (copy := weight.copy_at_hand()) is not None}
        # With one rank the copy is the shard, which the next step changes.
        values = {weight: copy.to(device, copy=beside) for weight, copy in copies.items()}
        missing = sorted(set(weights) - set(values), key=lambda weight: weight.id)
        values.update(zip(missing, fetch(missing, what, device=device), strict=True))
    return [values[weight] for weight in weights]


@contextmanager
def pinned(weights: Sequence[ShardedParam], what: str) -> Iterator[None]:
    """All reads in the block are of one step, even while another thread trains: its next step waits."""
    with ExitStack() as stack:
        for channel in transfer.by_channel(weights) if is_bystander() else ():
            stack.enter_context(channel.pinned(what))
        yield


@contextmanager
def engines_kept_out(weights: Sequence[ShardedParam], what: str) -> Iterator[None]:
    """For a block that changes what is gathered, which an engine in another thread would trip over."""
    with ExitStack() as stack:
        if weights and is_bystander():
            make_current(weights[0].rank_device)
            if any(weight.engine for weight in weights):
                stack.enter_context(runtime.running)
                stack.enter_context(pinned(weights, what))
        yield


def refuse_tensor_parallel(weights: Iterable[ShardedParam], what: str) -> None:
    if any(weight.is_tensor_parallel for weight in weights):
        raise UnsupportedError(
            f"{what} would give only this rank's slice of each layer, as the model is tensor-parallel too.\n"
            "Call engine.save_16bit_model or engine.save_checkpoint on every rank."
        )


def _refuse_second_step(weights: Sequence[ShardedParam]) -> None:
    thread = runtime.thread
    if not thread.unread.isdisjoint(ids := [weight.id for weight in weights]):
        thread.unread.difference_update(ids)
        thread.read_in = runtime.generation if thread.read_in is None else thread.read_in
        if thread.read_in != runtime.generation:
            thread.unread.clear()
            raise UnsupportedError(
                "the weights changed while this thread was reading a state dict of them, so it would mix two steps.\n"
                "Use ds_peft_patch.full_state_dict(model), or pass the state dict straight to torch.save."
            )


def values_of(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    """As `read`, for any mixture of partitioned and ordinary tensors."""
    weights = sharded_among(tensors)
    values = {id(weight.param): value for weight, value in zip(weights, read(weights, what), strict=True)}
    return [values[id(tensor)] if id(tensor) in values else tensor.detach() for tensor in tensors]


def with_parameters(model: nn.Module, given: Mapping[str, object] | None) -> StateDict:
    """The model's state dict, or the `given` one, with the partitioned parameter in place of what stands for it."""
    own = model.state_dict(keep_vars=True)
    if given is None:
        return own
    empty = [key for key, value in given.items() if isinstance(value, Tensor) and not value.numel()]
    aliased = {key: weight.param for key, value in given.items() if (weight := source_of(value))}
    return {**given, **{key: own[key] for key in empty if sharded(own.get(key))}, **aliased}


def whole_state(
    state: Mapping[str, object], what: str, device: Device = None, *, shows_progress: bool = False
) -> StateDict:
    """A `keep_vars` state dict with whole, detached tensors. Tied entries stay one tensor."""
    whole: dict[int, Tensor] = {}
    refuse_tensor_parallel(weights := sharded_among(state.values()), what)
    with pinned(weights, what):
        batches = list(transfer.batches((weight, weight.nbytes) for weight in weights))
        for batch in activity.progress(what, "batch", batches) if shows_progress else batches:
            whole |= {id(w.param): value for w, value in zip(batch, read(batch, what, device), strict=True)}
    for value in state.values():
        if isinstance(value, Tensor) and id(value) not in whole:
            whole[id(value)] = value.detach().to(device, copy=isinstance(value, Alias))
    return {key: whole.get(id(value), value) for key, value in state.items()}


@contextmanager
def held(
    weights: Sequence[ShardedParam], what: str, *, stores: bool | None = False, served: Mapping[int, Tensor] = {}
) -> Iterator[None]:
    """Keep `weights` whole, then leave each as it was found. `served` holds values that have been gathered already.

    `stores` tells nested writes whether this context will store them. None hides it from them, and leaves the
    storing to the caller.
    """
    with engines_kept_out(weights, what):
        missing = [weight for weight in weights if not weight.is_gathered]
        if rest := [weight for weight in missing if weight.id not in served or weight in runtime.exposed]:
            for weight in rest:
                weight.refuse_if_in_flight(what)
            served = {**served, **dict(zip((weight.id for weight in rest), fetch(rest, what), strict=True))}
        with raw():
            placeholders = {weight: weight.swap_in(served[weight.id]) for weight in missing}
            for weight in weights:
                weight.hold()
        del served  # The generator's frame must not keep a weight alive.
        for weight in weights if stores is not None else ():
            weight.enter_context(stores=bool(stores))
        try:
            with untracked([] if stores is None else weights):
                yield
        finally:
            for weight in weights if stores is not None else ():
                weight.leave_context()
            _let_go(weights, placeholders)


def _let_go(weights: Sequence[ShardedParam], placeholders: Mapping[ShardedParam, Tensor]) -> None:
    """Storing what was written to one may fail, which must not leave the others held."""
    failure = None
    for weight in weights:
        try:
            weight.let_go()
        except Exception as error:
            failure = failure or error
        if weight in placeholders and weight.has_copy and not weight.in_use:
            weight.release(placeholders[weight])
    if failure:
        raise failure
