"""Changing partitioned weights: the ranks agree on the change, and each stores its part."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ds_peft_patch.errors import PeerError, RankMismatchError, UnsupportedError, describe
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.ranks.protocol import Writing
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.ranks.threads import warn_at_line
from ds_peft_patch.weights import gather, storing, streams, transfer
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.partials import fingerprint
from ds_peft_patch.weights.state import Weights, thread
from ds_peft_patch.weights.weight import Hold, State, Weight

_STORING = frozenset((Hold.WRITE, Hold.MODIFIER))


def unstored(weights: Iterable[Weight]) -> list[Weight]:
    """Those whose changes no open context is going to store."""
    return [weight for weight in weights if _STORING.isdisjoint(weight.holds) or not weight.await_whole()]


def agree(weights: Sequence[Weight], what: str, *, optional: bool = False) -> bool:
    """Wait until every rank is about to make this write. False if they are not and the write may do without them.

    It may inside the user's own gather, where one rank can merge and save its copy without the plugin too.
    """
    optional = optional or all(weight.state is State.OPEN for weight in weights)
    return all(
        channel.write(what, ("write", what), [weight.id for weight in shared], optional=optional).agreed
        for channel, shared in transfer.by_channel(weights).items()
    )


def refuse_quantized(weights: Iterable[Weight], what: str) -> None:
    if scheme := next(filter(None, (weight.quantization for weight in weights)), ""):
        raise UnsupportedError(
            f"{what} would change partitioned weights that are quantized ({scheme}).\n"
            "Save the adapter, and apply it to a model that is loaded without quantization."
        )


def refuse_other_shape(values: Mapping[Weight, Tensor], what: str) -> None:
    for weight, value in values.items():
        if value.shape != weight.shape:
            raise UnsupportedError(
                f"{what} turned a partitioned parameter of shape {tuple(weight.shape)} into "
                f"{tuple(value.shape)}.\nAssign a new nn.Parameter instead."
            )


@contextmanager
def writing(weights: Sequence[Weight], what: str, *, optional: bool = False) -> Iterator[bool]:
    """A block that changes shards. Yields what `agree` says."""
    keep_pointer_writes(weights)
    with changing(weights):
        yield agree(weights, what, optional=optional)


@contextmanager
def changing(weights: Iterable[Weight], writer: Writing = Writing.OURS) -> Iterator[list[Channel]]:
    """Around the round that agrees on a write, and the write."""
    with ExitStack() as stack:
        for channel in (channels := list(transfer.by_channel(weights))):
            stack.enter_context(channel.changing_shards(writer))
        if channels:
            stack.enter_context(streams.changing_shards())
        yield channels


def assign(values: Mapping[Weight, Tensor], what: str, *, keep_precision: bool = False) -> None:
    """Give weights new values, on every rank. Slices of different values would make no sense, so the first rank's win.

    Inside `GatheredParameters(modifier_rank=...)` one rank may do so alone, and the end of that context stores them.
    """
    refuse_quantized(values, what)
    whole = {weight: value.detach().to(weight.device, weight.dtype) for weight, value in values.items()}
    changes = [fingerprint(value) for value in whole.values()]
    if whole and all(isinstance(weight, Gradient) for weight in whole):  # Without the plugin, there is none to change.
        if not commit(whole, what, changes, optional=True):
            warn_at_line("only some ranks change this gradient, so that is dropped. Change it on every rank.")
    elif whole and not commit(whole, what, changes, optional=bool(thread.deferred), keep_precision=keep_precision):
        for weight, value in whole.items():
            thread.deferred[-1].append(weight)
            weight.fill(value.clone(memory_format=torch.contiguous_format))
            weight.hold(Hold.MODIFIER)


def keep_changes(weights: Sequence[Weight], what: str, *, suspect: bool = False) -> bool:
    """Store what has been written to the whole copies, before they go. It communicates only if something has.

    DeepSpeed drops such writes, so one that cannot be stored is dropped with a warning. `suspect`: take all to be
    written. Returns whether it has stored any.
    """
    written = [weight for weight in weights if (suspect or weight.written or weight.merged) and weight.await_whole()]
    for weight in written:
        weight.written, weight.merged, weight.kept = False, None, None
    if any(weight.data.numel() and weight.data.shape != weight.shape for weight in written):
        warn_at_line(f"{what} gave a partitioned weight another shape, which is dropped. Assign a new nn.Parameter.")
    if not (written := [w for w in written if not w.quantization and w.data.shape == w.shape]):
        return False
    changes = [fingerprint(weight.data) if weight in written else None for weight in weights]
    if commit(_copies(weights), what, changes, optional=True):
        return True
    # This rank is on its own. That does no harm if it has put everything back as it was.
    for weight, stored in zip(written, gather.fetch(written, what), strict=True):
        if fingerprint(stored) != fingerprint(weight.data):
            weight.data = stored
            warn_at_line(f"only some ranks are {what}, so that is dropped. To keep a change, make it on every rank.")
    return False


def keep_read_only_changes(weights: Sequence[Weight], *, suspect: bool = False) -> None:
    """At the end of a gather in which DeepSpeed expects no write. Some programs want it dropped, and some kept."""
    if keep_changes(unstored(weights), "changing weights inside a read-only gather", suspect=suspect) and not suspect:
        warn_at_line(
            "weights were written to inside a gather without a modifier_rank. DeepSpeed would drop that, and here it "
            "is kept. To have it dropped, write to a clone(), or gather with ds_peft_patch.gathered(...). To keep it "
            "without this warning, use GatheredParameters(..., modifier_rank=0)."
        )


def keep_pointer_writes(weights: Iterable[Weight]) -> None:
    """Store what compiled code has written through the pointers that it was given."""
    exposed = Weights.current.exposed
    for weight in [weight for weight in weights if weight in exposed] if exposed else ():
        buffer, before = exposed[weight]
        if (now := fingerprint(buffer)) != before:
            del exposed[weight]
            assign({weight: buffer}, "storing what was written through a weight's data_ptr()", keep_precision=True)
            exposed[weight] = buffer, now


@contextmanager
def editing(
    weights: Sequence[Weight],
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
    a rank that is on its own then keeps the change to its whole copy. A block that `requantizes` renews the scales.
    """
    weights = unstored(weights)
    if likely:
        refuse_quantized([] if requantizes else weights, what)
        agreed = agree(weights, what) if agreed is None else agreed
    optional = optional or all(weight.state is State.OPEN for weight in weights)
    # With one rank DeepSpeed's whole copy is the shard itself, so the block always gets a copy of its own.
    originals = {weight: weight.data for weight in weights if weight.await_whole()}
    with gather.held(weights, what, Hold.WRITE):
        for weight, original in originals.items():
            weight.data = original.clone()
        before = [fingerprint(weight.data) for weight in weights]
        kept = False
        try:
            try:
                yield
                refuse_other_shape(_copies(weights), what)
            except Exception as error:
                if agreed and not isinstance(error, PeerError | RankMismatchError):
                    _compare(weights, what, {"failure": describe(error)})
                raise
            after = [fingerprint(weight.data) for weight in weights]
            if not likely and after != before:
                refuse_quantized(weights, what)
                agreed = agree(weights, what, optional=optional)
            if agreed:
                changes = [new if new != old else None for old, new in zip(before, after, strict=True)]
                commit(_copies(weights), what, changes)
            kept = True
        finally:
            for weight, original in originals.items():
                weight.data = original.copy_(weight.data) if kept and original.dtype == weight.dtype else original


@contextmanager
def by_deepspeed(weights: Sequence[Weight], what: str, amount: int = 0) -> Iterator[bool]:
    """Around one of DeepSpeed's own writes to these weights. Yields whether all ranks have given the same `amount`."""
    with changing(weights, Writing.FOREIGN) as channels:
        amounts = {each for channel in channels for each in channel.reduce(what, what, amount=amount).amounts}
        try:
            yield len(amounts) < 2
        finally:
            for weight in weights:
                weight.note_change()


def _compare(
    weights: Sequence[Weight], what: str, outcome: dict[str, object], optional: bool = False
) -> dict[Channel, Reply]:
    return {
        channel: channel.write(what, "commit", [weight.id for weight in shared], note=outcome, optional=optional)
        for channel, shared in transfer.by_channel(weights).items()
    }


def commit(
    values: Mapping[Weight, Tensor],
    what: str,
    changes: Sequence[int | None],
    *,
    optional: bool = False,
    keep_precision: bool = True,
) -> bool:
    """Store the whole values that any rank has changed. False if that is `optional` and the others are elsewhere.

    `changes` has a fingerprint for each that this rank has changed. Where ranks differ, the lowest that has one wins.
    """
    with changing(values):
        replies = _compare(list(values), what, {"changes": changes}, optional)
        if not all(reply.agreed for reply in replies.values()):
            return False
        for channel, reply in replies.items():
            channel.raise_if_any_failed(what, {rank: outcome.get("failure") for rank, outcome in reply.notes.items()})
        for index, (weight, value) in enumerate(values.items()):
            channel = transfer.channel_of(weight)
            results = {rank: outcome["changes"][index] for rank, outcome in replies[channel].notes.items()}
            changers = [rank for rank, result in results.items() if result is not None]
            if len(set(results.values())) > 1:
                transfer.broadcast([value := value.clone()], changers[0], weight, what)
            if changers:
                storing.store(weight, value, keep_precision=keep_precision)
    return True


def _copies(weights: Iterable[Weight]) -> dict[Weight, Tensor]:
    return {weight: weight.data for weight in weights}
