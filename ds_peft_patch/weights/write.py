"""Changing partitioned weights: the ranks agree on the change, and each stores its part."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypedDict

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import PeerError, RankMismatchError, UnsupportedError, describe
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather, transfer
from ds_peft_patch.weights.device import note_write
from ds_peft_patch.weights.param import ShardedParam, sharded_among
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


@contextmanager
def writing(weights: Sequence[ShardedParam], what: str, *, optional: bool = False) -> Iterator[bool]:
    """A block that changes shards. Yields what `agree` says."""
    with _changing(transfer.by_channel(weights), after_collective=False):
        yield agree(weights, what, optional=optional)


@contextmanager
def editing(
    weights: Sequence[ShardedParam],
    what: str,
    *,
    agreed: bool | None = None,
    likely: bool = True,
    optional: bool = False,
) -> Iterator[None]:
    """Hold `weights` whole, and store what the block changes unless it raises on any rank.

    Where ranks change a weight differently, the lowest rank that changed it wins. `agreed` passes on an earlier
    `agree`. With `likely=False` the other ranks are needed only if something does change, and with `optional`
    a rank that is on its own then keeps the change to its gathered copy.
    """
    weights = unstored(weights)
    if likely:
        refuse_quantized(weights, what)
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
                _check_shapes(weights, what)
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


def by_deepspeed(call: Call[T]) -> T:
    """Run one of DeepSpeed's own writes, which all begin with a collective."""
    with _changing(runtime.channels.values(), after_collective=True):
        return call()


def partition_and_serve(call: Call[None], param: nn.Parameter) -> None:
    """DeepSpeed partitions `param`. All ranks are here, so it is the moment to open their channel."""
    with _changing(runtime.channels.values(), after_collective=True):
        call()
        transfer.by_channel(sharded_among([param]))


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
def _changing(channels: Iterable[Channel], *, after_collective: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for channel in list(channels):
            stack.enter_context(channel.changing_shards(after_collective=after_collective))
        if runtime.weights or after_collective:
            stack.callback(note_write)
        yield


def _check_shapes(weights: Sequence[ShardedParam], what: str) -> None:
    for weight in weights:
        if weight.data.shape != weight.shape:
            raise UnsupportedError(
                f"{what} turned a partitioned parameter of shape {tuple(weight.shape)} into "
                f"{tuple(weight.data.shape)}.\nAssign a new nn.Parameter instead."
            )


def _compare(weights: Sequence[ShardedParam], what: str, outcome: _Outcome) -> dict[Channel, dict[int, _Outcome]]:
    return {
        channel: channel.write(what, "commit", [weight.id for weight in shared], note=outcome).notes
        for channel, shared in transfer.by_channel(weights).items()
    }


def _commit(weights: Sequence[ShardedParam], what: str, changes: list[int | None]) -> None:
    with _changing(transfer.by_channel(weights), after_collective=False):
        outcomes = _compare(weights, what, {"changes": changes})
        for channel, by_rank in outcomes.items():
            channel.raise_if_any_failed(what, {rank: outcome.get("failure") for rank, outcome in by_rank.items()})
        for index, weight in enumerate(weights):
            channel = transfer.channel_of(weight)
            results = {rank: outcome["changes"][index] for rank, outcome in outcomes[channel].items()}
            changers = [rank for rank, result in results.items() if result is not None]
            if len(set(results.values())) > 1:
                with channel.watched(what):
                    transfer.broadcast([weight.data], changers[0], channel)
            if changers:
                weight.store(weight.data)
