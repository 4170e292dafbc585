"""Changing partitioned weights: the ranks agree on the change, and each stores its part."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch import activity
from ds_peft_patch.errors import PeerError, RankMismatchError, UnsupportedError, describe
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.protocol import Writing, digest
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather, streams, transfer
from ds_peft_patch.weights.finding import sharded_among
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import Call, T

_CHUNK = 1 << 16


class _Outcome(TypedDict, total=False):
    """What a rank tells the others at the end of an edit."""

    failure: str
    changes: list[int | None]  # for each weight its new fingerprint, if it has changed


def unstored(weights: Iterable[ShardedParam]) -> list[ShardedParam]:
    """Those whose changes no open context is going to store."""
    return [weight for weight in weights if not weight.stored_by_context]


def agree(weights: Sequence[ShardedParam], what: str, *, optional: bool = False) -> bool:
    """Wait until every rank is about to make this write. False if they are not and the write may do without them.

    It may inside the user's own gather, where one rank can merge and save its copy without the plugin too.
    """
    optional = optional or all(weight.gathered_by_user for weight in weights)
    return all(
        channel.write(what, ("write", what), [weight.id for weight in shared], optional=optional).agreed
        for channel, shared in transfer.by_channel(weights).items()
    )


def refuse_quantized(weights: Iterable[ShardedParam], what: str) -> None:
    if scheme := next(filter(None, (weight.quantization for weight in weights)), ""):
        raise UnsupportedError(
            f"{what} would change partitioned weights that are quantized ({scheme}).\n"
            "Save the adapter, and apply it to a model that is loaded without quantization."
        )


def refuse_other_shape(values: Mapping[ShardedParam, Tensor], what: str) -> None:
    for weight, value in values.items():
        if value.shape != weight.shape:
            raise UnsupportedError(
                f"{what} turned a partitioned parameter of shape {tuple(weight.shape)} into "
                f"{tuple(value.shape)}.\nAssign a new nn.Parameter instead."
            )


@contextmanager
def writing(weights: Sequence[ShardedParam], what: str, *, optional: bool = False) -> Iterator[bool]:
    """A block that changes shards. Yields what `agree` says."""
    keep_pointer_writes(weights)
    with changing(weights):
        yield agree(weights, what, optional=optional)


def changing(weights: Iterable[ShardedParam]) -> AbstractContextManager[None]:
    """Around the round that agrees on a write, and the write."""
    return _changing(transfer.by_channel(weights), Writing.OURS)


def assign(values: Mapping[ShardedParam, Tensor], what: str, *, keep_precision: bool = False) -> None:
    """Give weights new values, on every rank. Slices of different values would make no sense, so the first rank's win.

    Inside `GatheredParameters(modifier_rank=...)` one rank may do so alone, and the end of that context stores them.
    """
    refuse_quantized(values, what)
    deferred = runtime.thread.deferred
    for channel, weights in transfer.by_channel(values).items():
        whole = [values[weight].detach().to(weight.device, weight.dtype) for weight in weights]
        amount = digest([fingerprint(value) for value in whole])
        with changing(weights):
            reply = channel.write(what, "assign", [w.id for w in weights], amount=amount, optional=bool(deferred))
            if len(set(reply.amounts)) > 1 and reply.agreed:
                whole = [value.clone() for value in whole]
                with channel.watched(what):
                    transfer.broadcast(whole, 0, weights[0])
            for weight, value in zip(weights, whole, strict=True):
                if reply.agreed:
                    weight.store(value, keep_precision=keep_precision)
                else:
                    deferred[-1].append(weight)
                    weight.fill(value.clone(memory_format=torch.contiguous_format))
                    weight.enter_context(stores=True)


def keep_changes(weights: Sequence[ShardedParam], what: str, *, suspect: bool = False) -> None:
    """Store what has been written to the gathered copies, before they go. It communicates only if something has.

    `suspect`: take all to be written.
    """
    written = [weight for weight in weights if (suspect or weight.written) and weight.is_gathered]
    for weight in written:
        weight.written = False
    if not (written := [weight for weight in written if not weight.quantization]):
        return
    refuse_other_shape({weight: weight.data for weight in written}, what)
    changes = [fingerprint(weight.data) if weight in written else None for weight in weights]
    if _commit(weights, what, changes, optional=True):
        return
    # This rank is on its own. That does no harm if it has put everything back as it was.
    stored = dict(zip(written, gather.fetch(written, what), strict=True))
    if any(fingerprint(value) != fingerprint(weight.data) for weight, value in stored.items()):
        try:
            _commit(weights, what, changes)
        except RankMismatchError:
            for weight, value in stored.items():
                weight.data = value
            raise


def keep_pointer_writes(weights: Iterable[ShardedParam]) -> None:
    """Store what compiled code has written through the pointers that it was given."""
    for weight in [weight for weight in weights if weight in runtime.exposed] if runtime.exposed else ():
        buffer, before = runtime.exposed[weight]
        if (now := fingerprint(buffer)) != before:
            del runtime.exposed[weight]
            assign({weight: buffer}, "storing what was written through a weight's data_ptr()", keep_precision=True)
            runtime.exposed[weight] = buffer, now


@contextmanager
def editing(
    weights: Sequence[ShardedParam],
    what: str,
    *,
    agreed: bool | None = None,
    likely: bool = True,
    optional: bool = False,
    requantizes: bool = False,
) -> Iterator[None]:
    """Hold `weights` whole, and store what the block changes unless it raises on any rank.

    Where ranks change a weight differently, the lowest rank that changed it wins. `agreed` passes on an earlier
    `agree`. With `likely=False` the other ranks are needed only if something does change, and with `optional`
    a rank that is on its own then keeps the change to its gathered copy. A block that `requantizes` renews the scales.
    """
    weights = unstored(weights)
    if likely:
        refuse_quantized([] if requantizes else weights, what)
        agreed = agree(weights, what) if agreed is None else agreed
    optional = optional or all(weight.gathered_by_user for weight in weights)
    # With one rank DeepSpeed's gathered copy is the shard itself, so the block always gets a copy of its own.
    originals = {weight: weight.data for weight in weights if weight.is_gathered}
    with gather.held(weights, what, stores=True):
        for weight, original in originals.items():
            weight.data = original.clone()
        before = [fingerprint(weight.data) for weight in weights]
        kept = False
        try:
            try:
                yield
                refuse_other_shape({weight: weight.data for weight in weights}, what)
            except Exception as error:
                if agreed and not isinstance(error, PeerError | RankMismatchError):
                    _compare(weights, what, {"failure": describe(error)})
                raise
            after = [fingerprint(weight.data) for weight in weights]
            if not likely and after != before:
                refuse_quantized(weights, what)
                agreed = agree(weights, what, optional=optional)
            if agreed:
                _commit(weights, what, [new if new != old else None for old, new in zip(before, after, strict=True)])
            kept = True
        finally:
            for weight, original in originals.items():
                weight.data = original.copy_(weight.data) if kept and original.dtype == weight.dtype else original


def by_deepspeed(call: Call[T], channels: Sequence[Channel], what: str) -> T:
    """Run one of DeepSpeed's own writes."""
    with _changing(channels, Writing.FOREIGN):
        for channel in channels:
            channel.reduce(what, what)
        return call()


def partition_and_serve(call: Call[None], param: nn.Parameter) -> None:
    """DeepSpeed partitions `param`. All ranks are here, so it is the moment to open their channel."""
    runtime.trainer = threading.get_ident()
    call()
    activity.announce(dist.get_rank(), dist.get_world_size())
    for weight in sharded_among([param]):
        transfer.serve_from_now_on(weight)
    streams.note_write()


def fingerprint(tensor: Tensor) -> int:
    """A position-sensitive checksum of the bits, computed on the tensor's device."""
    words = tensor.detach().reshape(-1).contiguous()
    words = words.view({1: torch.uint8, 2: torch.int16}.get(words.element_size(), torch.int32))
    factors = _odd_factors(words.device)
    sums = [(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return hash(tuple(torch.stack(sums).tolist()))


@functools.cache
def _odd_factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_CHUNK,), generator=generator, device="cpu") | 1).to(device)


@contextmanager
def _changing(channels: Iterable[Channel], writer: Writing) -> Iterator[None]:
    with ExitStack() as stack:
        for channel in (channels := list(channels)):
            stack.enter_context(channel.changing_shards(writer))
        if channels:
            streams.await_reads()
            stack.callback(streams.note_write)
        yield


def _compare(
    weights: Sequence[ShardedParam], what: str, outcome: _Outcome, optional: bool = False
) -> dict[Channel, Reply]:
    return {
        channel: channel.write(what, "commit", [weight.id for weight in shared], note=outcome, optional=optional)
        for channel, shared in transfer.by_channel(weights).items()
    }


def _commit(weights: Sequence[ShardedParam], what: str, changes: list[int | None], *, optional: bool = False) -> bool:
    """Store the gathered copies that any rank has changed. False if that is `optional` and the others are elsewhere."""
    with changing(weights):
        replies = _compare(weights, what, {"changes": changes}, optional)
        if not all(reply.agreed for reply in replies.values()):
            return False
        for channel, reply in replies.items():
            channel.raise_if_any_failed(what, {rank: outcome.get("failure") for rank, outcome in reply.notes.items()})
        for index, weight in enumerate(weights):
            channel = transfer.channel_of(weight)
            results = {rank: outcome["changes"][index] for rank, outcome in replies[channel].notes.items()}
            changers = [rank for rank, result in results.items() if result is not None]
            if len(set(results.values())) > 1:
                with channel.watched(what):
                    transfer.broadcast([weight.data], changers[0], weight)
            if changers:
                weight.store(weight.data, keep_precision=True)
    return True
