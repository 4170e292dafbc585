"""Whole values of partitioned weights. Any rank may read at any time, alone or with the others."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ds_peft_patch import activity
from ds_peft_patch.activity import Activity
from ds_peft_patch.errors import UnsupportedError, logger
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.ranks.threads import Threads, doing, in_backward, is_background_thread
from ds_peft_patch.weights import cache, swapping, transfer
from ds_peft_patch.weights.alias import Alias, source_of
from ds_peft_patch.weights.finding import weight_of, weights_among
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.shards import Format
from ds_peft_patch.weights.state import Weights, thread
from ds_peft_patch.weights.streams import make_current
from ds_peft_patch.weights.weight import Hold, Weight, id_of, placeholders, released_on_error, untracked

StateDict = dict[str, Any]  # tensors, and whatever a module's get_extra_state returns
Device: TypeAlias = torch.device | str | None


def request(
    channel: Channel,
    weights: Sequence[Weight],
    what: str,
    method: str,
    amount: int = 0,
    *,
    patient: bool = False,
    meanwhile: Callable[[], object] | None = None,
) -> Reply:
    """Ask for `weights`. If all ranks agree on them and on `method`, the caller must now gather by that method."""
    ids = sorted(map(id_of, weights))
    if logger.isEnabledFor(logging.DEBUG):
        size = f"{len(ids)} weight(s), {sum(weight.nbytes for weight in weights):,} bytes"
        logger.debug("ds_peft_patch: rank %s gathers %s: %s", Activity.current.rank, size, doing(what))
    # Serving the rank that is furthest behind lets it catch up. Backward runs from the last weight to the first.
    order = (1 << 40) - ids[-1] if in_backward() else ids[0]
    return channel.read(what, method, ids, order=order, amount=amount, patient=patient, meanwhile=meanwhile)


def fetch(
    weights: Sequence[Weight], what: str, served: Mapping[int, Tensor] | None = None, device: Device = None
) -> list[Tensor]:
    """Values rebuilt from the shards. `served` holds those that an earlier request has already brought."""
    values = dict(served or {})
    if exposed := Weights.current.exposed:  # Compiled code may have written to these.
        values |= {weight.id: exposed[weight][0].clone() for weight in weights if weight in exposed}
    for channel, shared in transfer.by_channel(weights).items():
        while missing := [weight for weight in shared if weight.id not in values]:
            values |= _fetch_some(channel, missing, what)
    with torch.inference_mode(False):
        return [weight.true_values(values[weight.id].to(device or weight.device)) for weight in weights]


def _fetch_some(channel: Channel, weights: Sequence[Weight], what: str) -> dict[int, Tensor]:
    alone = channel.transport and is_background_thread()  # Such a read is never agreed, so needs no room on the device.
    values = {} if alone else copies_of_kept(weights)
    plain = transfer.Gather([w for w in weights if w.is_plain and not alone and w.id not in values], channel)
    if not (reply := request(channel, weights, what, "read", kept_digest(values))).agreed:
        return reply.values
    if len(set(reply.amounts)) > 1:  # A rank has dropped a copy, or knows it to be out of date.
        cache.drop(weights)
        return {}
    with channel.agreed(), channel.watched(what):
        plain.start()
        values |= plain.values()
        return values | {weight.id: _through_deepspeed(weight) for weight in weights if weight.id not in values}


def copies_of_kept(weights: Iterable[Weight]) -> dict[int, Tensor]:
    with torch.inference_mode(False):
        return {weight.id: kept.clone() for weight in weights if (kept := cache.current(weight)) is not None}


def kept_digest(values: Mapping[int, Tensor]) -> int:
    return digest(sorted(values)) if values else 0


def _through_deepspeed(weight: Weight) -> Tensor:
    """A collective, for the formats that only DeepSpeed can swap in or dequantize."""
    make_current(weight.rank_device)
    with placeholders([weight]), released_on_error([weight]):
        weight.param.all_gather_coalesced([weight.param], quantize=weight.format is Format.QUANTIZED).wait()
        value = weight.data.clone() if weight.group.size() == 1 else weight.data
        weight.param.partition()
    return value


def read(weights: Sequence[Weight], what: str, device: Device = None) -> list[Tensor]:
    """Whole values, with no communication for what is whole already. It changes no parameter's state.

    They are on `device`, or on each weight's own.
    """
    background = is_background_thread()
    with pinned(weights if background else [], what):
        if background:
            _refuse_second_step(weights)
        copies = {weight: copy for weight in weights if (copy := weight.whole_copy()) is not None}
        # With one rank the copy is the shard, which the next step changes.
        values = {weight: copy.to(device, copy=background) for weight, copy in copies.items()}
        missing = sorted(set(weights) - set(values), key=lambda weight: weight.id)
        values.update(zip(missing, fetch(missing, what, device=device), strict=True))
    return [values[weight] for weight in weights]


@contextmanager
def pinned(weights: Sequence[Weight], what: str) -> Iterator[None]:
    """All reads in the block are of one step, even while another thread trains: its next step waits."""
    with ExitStack() as stack:
        for channel in transfer.by_channel(weights) if weights and is_background_thread() else ():
            stack.enter_context(channel.pinned(what))
        yield


@contextmanager
def engines_kept_out(weights: Sequence[Weight], what: str) -> Iterator[None]:
    """For a block that changes what is gathered, which an engine in another thread would trip over."""
    with ExitStack() as stack:
        if weights and is_background_thread():
            make_current(weights[0].rank_device)
            if any(weight.engine for weight in weights):
                stack.enter_context(Threads.current.running)
                stack.enter_context(pinned(weights, what))
        yield


def refuse_tensor_parallel(weights: Iterable[Weight], what: str) -> None:
    """Under AutoTP or Megatron, even a whole weight is only a slice."""
    if any(vars(weight.param).get("tensor_model_parallel") for weight in weights):
        raise UnsupportedError(
            f"{what} would give only this rank's slice of each layer, as the model is tensor-parallel too.\n"
            "Call engine.save_16bit_model or engine.save_checkpoint on every rank."
        )


def _refuse_second_step(weights: Sequence[Weight]) -> None:
    unread, by_id = thread.unread, Weights.current.by_id
    if not (wanted := [weight for weight in weights if weight.id in unread]):
        return
    if unread[wanted[0].id] is None:
        unread.update({key: weight.version for key in unread if (weight := by_id.get(key))})
    if [weight for weight in wanted if unread.pop(weight.id, weight.version) != weight.version]:
        unread.clear()
        raise UnsupportedError(
            "the weights changed while this thread was reading a state dict of them, so it would mix two steps.\n"
            "Use ds_peft_patch.full_state_dict(model), or pass the state dict straight to torch.save."
        )


def values_of(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    """As `read`, for any mixture of partitioned and ordinary tensors."""
    weights = weights_among(tensors)
    values = {id(weight.param): value for weight, value in zip(weights, read(weights, what), strict=True)}
    return [values[id(tensor)] if id(tensor) in values else tensor.detach() for tensor in tensors]


def with_parameters(model: nn.Module, given: Mapping[str, object] | None) -> StateDict:
    """The model's state dict, or the `given` one, with the partitioned parameter in place of what stands for it."""
    own = model.state_dict(keep_vars=True)
    if given is None:
        return own
    empty = [key for key, value in given.items() if isinstance(value, Tensor) and not value.numel()]
    sources = {key: source_of(value) for key, value in given.items()}
    aliased = {key: weight.param for key, weight in sources.items() if weight and not isinstance(weight, Gradient)}
    return {**given, **{key: own[key] for key in empty if weight_of(own.get(key))}, **aliased}


def whole_state(
    state: Mapping[str, object], what: str, device: Device = None, *, shows_progress: bool = False
) -> StateDict:
    """A `keep_vars` state dict with whole, detached tensors. Tied entries stay one tensor."""
    whole: dict[int, Tensor] = {}
    refuse_tensor_parallel(weights := weights_among(state.values()), what)
    with pinned(weights, what):
        batches = list(transfer.batches((weight, weight.nbytes) for weight in weights))
        for batch in activity.progress(what, "batch", batches) if shows_progress else batches:
            whole |= {id(w.param): value for w, value in zip(batch, read(batch, what, device), strict=True)}
    for value in state.values():
        if isinstance(value, Tensor) and id(value) not in whole:
            whole[id(value)] = value.detach().to(device, copy=isinstance(value, Alias))
    return {key: whole.get(id(value), value) for key, value in state.items()}


@contextmanager
def held(weights: Sequence[Weight], what: str, reason: Hold, served: Mapping[int, Tensor] = {}) -> Iterator[None]:
    """Keep `weights` whole, then leave each as it was found. `served` holds values that have been gathered already.

    What is written under Hold.COMPUTE is stored at the end. Under any other, that is up to the caller.
    """
    with engines_kept_out(weights, what):
        if exposed := Weights.current.exposed:
            served = {
                weight.id: served[weight.id] for weight in weights if weight.id in served and weight not in exposed
            }
        computes, holding, emptied = reason is Hold.COMPUTE, list[Weight](), list[Weight]()
        swapped, rest = swapping.swap_in(weights, served) if computes else ([], weights)
        try:
            emptied = [weight for weight in rest if not weight.await_whole()]
            if missing := [weight for weight in emptied if weight.id not in served]:
                served = {**served, **dict(zip(map(id_of, missing), fetch(missing, what), strict=True))}
            for weight in emptied:
                weight.fill(served[weight.id])
            for weight in rest:
                holding.append(weight)
                weight.hold(reason)
            del served  # The generator's frame must not keep a weight alive.
            with nullcontext() if computes else untracked(weights):
                yield
        finally:
            if holding := (left := swapping.swap_out(swapped)) + holding:
                _let_go(holding, reason, {*left, *emptied})


def _let_go(weights: Sequence[Weight], reason: Hold, emptied: set[Weight]) -> None:
    """Storing what was written to one may fail, which must not leave the others held."""
    failure = None
    for weight in weights:
        try:
            weight.let_go(reason)
        except Exception as error:
            failure = failure or error
        if weight in emptied and weight.is_whole and not weight.users:
            weight.release()
    if failure:
        raise failure
