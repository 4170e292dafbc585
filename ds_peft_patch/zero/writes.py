"""Changing partitioned parameters. A write reaches the shard, the gathered copy and the optimizer's fp32 master."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.errors import PeerError, RankMismatchError, UnsupportedError
from ds_peft_patch.ranks.channel import Channel, Request, describe, raise_if_any_failed
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.zero import reads, shards, transfer

_CHUNK = 1 << 16
_CPU_TILE, _GPU_TILE = 1 << 17, 1 << 22  # elements of a product that exist at a time, where it must be rounded


def uncommitted(params: Sequence[Tensor]) -> list[Tensor]:
    """Those of `params` that no open context is going to store, as `GatheredParameters(modifier_rank=0)` would."""
    return [param for param in params if not (shards.is_held(param) and any(shards.record(param).contexts))]


def agree(params: Sequence[Tensor], what: str, *, optional: bool = False) -> bool:
    """Wait until every rank is about to make this write. False if they are not and the write may do without them.

    It may inside the user's own gather, where one rank can merge and save its copy without the plugin too.
    """
    kind = Kind.OFFER if optional or all(map(shards.is_held, params)) else Kind.WRITE
    return all(
        channel.ask(Request(kind, what, ("write", what), [param.ds_id for param in shared])).agreed
        for channel, shared in transfer.by_channel(params).items()
    )


def refuse_quantized(params: Sequence[Tensor], what: str) -> None:
    for param in params:
        if scheme := shards.quantization(param):
            raise UnsupportedError(
                f"{what} would change partitioned weights that are quantized ({scheme}).\n"
                "Save the adapter, and apply it to a model that is loaded without quantization."
            )


@contextmanager
def writing(params: Sequence[Tensor], what: str, *, optional: bool = False) -> Iterator[bool]:
    """A block that calls `store` or `add_product`. Yields what `agree` says."""
    with _unsettled(params):
        yield agree(params, what, optional=optional)


@contextmanager
def editing(
    params: Sequence[Tensor], what: str, *, agreed: bool | None = None, likely: bool = True, optional: bool = False
) -> Iterator[None]:
    """Hold `params` whole, and store what the block changes unless it raises on any rank.

    Where ranks change a parameter differently, the lowest rank that changed it wins. `agreed` passes on an earlier
    `agree`. With `likely=False` the other ranks are needed only if something does change, and with `optional`
    a rank that is on its own then keeps the change to its gathered copy.
    """
    params = uncommitted(params)
    if likely:
        refuse_quantized(params, what)
        agreed = agree(params, what) if agreed is None else agreed
    optional = optional or all(map(shards.is_held, params))
    # With one rank DeepSpeed's gathered copy is the shard itself, so the block always gets a copy of its own.
    originals = {id(param): param.data for param in params if shards.is_gathered(param)}
    with reads.held(params, what, commits=True):
        for param in params:
            if id(param) in originals:
                param.data = param.data.clone()
        before = [fingerprint(param.data) for param in params]
        kept = False
        try:
            try:
                yield
                _check_shapes(params, what)
            except Exception as error:
                if agreed and not isinstance(error, PeerError | RankMismatchError):
                    _compare(params, what, {"failure": describe(error)})
                raise
            after = [fingerprint(param.data) for param in params]
            if not likely and after != before:
                refuse_quantized(params, what)
                agreed = agree(params, what, optional=optional)
            if agreed:
                _commit(params, what, before, after)
            kept = True
        finally:
            for param in params:
                if (original := originals.get(id(param))) is not None:
                    param.data = original.copy_(param.data) if kept and original.dtype == param.dtype else original


def store(param: Tensor, value: Tensor) -> None:
    """Make `value`, which all ranks have whole, the parameter's. Communicates only for shards on NVMe."""
    value = value.detach()
    if shards.is_gathered(param) and value.data_ptr() != param.data_ptr():
        param.data.copy_(value)
    start, stop = shards.span(param)
    if param.ds_tensor.final_location == "nvme":
        _store_through_deepspeed(param, value)
    else:
        shards.local(param).copy_(value.reshape(-1)[start:stop])
    after_write(param, value.reshape(-1)[start:stop].to(param.dtype))


def add_product(
    param: Tensor, left: Tensor, right: Tensor, scale: float, *, round_first: bool, dry_run: bool = False
) -> bool:
    """Add `scale * left @ right` to a plain 2-D weight, computing only this rank's rows.

    `round_first` casts the product to the weight's dtype before the sum. A dry run changes nothing, and returns
    whether this rank's part would be finite.
    """
    start, stop = shards.span(param)
    width, shard = param.ds_shape[1], shards.local(param)
    if shards.is_gathered(param) and not dry_run:
        _add_rows(param.data.view(-1), 0, width, left, right, scale, round_first)
        shard.copy_(param.data.view(-1)[start:stop])
    else:
        target = shard.to(left.device, copy=dry_run)
        _add_rows(target, start, width, left, right, scale, round_first)
        if dry_run:
            return bool(target.isfinite().all())
        if target is not shard:
            shard.copy_(target)
    after_write(param, shard)
    return True


def after_write(param: Tensor, shard: Tensor, *, if_changed: bool = False) -> None:
    """Bring along the other copies of this rank's part. `if_changed` keeps the master's extra precision otherwise."""
    param.ds_secondary_tensor = None  # hpZ's copy; DeepSpeed rebuilds it at the next release
    if not has_master(param):
        return
    from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param

    trainable = param.requires_grad
    # DeepSpeed's setter ignores a parameter that set_adapter has frozen, yet the next step copies its master.
    param.requires_grad = True
    try:
        if if_changed and torch.equal(safe_get_local_fp32_param(param)[: len(shard)].to(shard), shard):
            return
        safe_set_local_fp32_param(param, torch.nn.functional.pad(shard, (0, param.ds_tensor.ds_numel - len(shard))))
    finally:
        param.requires_grad = trainable


def has_master(param: Tensor) -> bool:
    optimizer = getattr(param, "_z3_optimizer", None)
    return optimizer is not None and optimizer.get_param_id(param) in optimizer.grad_position


def fingerprint(tensor: Tensor) -> int:
    """A position-sensitive checksum of the bits, computed on the tensor's device."""
    words = tensor.detach().reshape(-1).contiguous()
    words = words.view({1: torch.uint8, 2: torch.int16}.get(words.element_size(), torch.int32))
    weights = _odd_weights(words.device)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return hash(tuple(torch.stack(sums).tolist()))


@functools.cache
def _odd_weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_CHUNK,), generator=generator, device="cpu") | 1).to(device)


@contextmanager
def _unsettled(params: Sequence[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for channel in transfer.by_channel(params):
            stack.enter_context(channel.changing_shards(after_collective=False))
        if params:
            stack.callback(transfer.note_write)
        yield


def _check_shapes(params: Sequence[Tensor], what: str) -> None:
    for param in params:
        if param.shape != param.ds_shape:
            raise UnsupportedError(
                f"{what} turned a partitioned parameter of shape {tuple(param.ds_shape)} into {tuple(param.shape)}.\n"
                "Assign a new nn.Parameter instead."
            )


def _compare(params: Sequence[Tensor], what: str, note: dict[str, Any]) -> dict[Channel, dict[int, Any]]:
    return {
        channel: channel.ask(Request(Kind.WRITE, what, "commit", [param.ds_id for param in shared], note)).notes
        for channel, shared in transfer.by_channel(params).items()
    }


def _commit(params: Sequence[Tensor], what: str, before: list[int], after: list[int]) -> None:
    changes = [new if new != old else None for old, new in zip(before, after, strict=True)]
    with _unsettled(params):
        notes = _compare(params, what, {"changes": changes})
        for channel, by_rank in notes.items():
            raise_if_any_failed(channel, what, {rank: note.get("failure") for rank, note in by_rank.items()})
        for index, param in enumerate(params):
            channel = transfer.channel_of(param)
            results = {rank: note["changes"][index] for rank, note in notes[channel].items()}
            changers = [rank for rank, result in results.items() if result is not None]
            if len(set(results.values())) > 1:
                with channel.watched(what):
                    transfer.broadcast([param], changers[0], channel)
            if changers:
                store(param, param.data)


def _add_rows(
    flat: Tensor, start: int, width: int, left: Tensor, right: Tensor, scale: float, round_first: bool
) -> None:
    """`flat` is the weight from element `start` on; its first and last rows may be cut."""
    head = min(-start % width, len(flat))
    rows = (len(flat) - head) // width
    pieces = [
        (0, 1, start % width, head),
        (head, rows, 0, width),
        (head + rows * width, 1, 0, len(flat) - head - rows * width),
    ]
    for offset, count, column, columns in pieces:
        if not count * columns:
            continue
        row = (start + offset) // width
        target = flat[offset : offset + count * columns].view(count, columns)
        a, b = left[row : row + count].to(flat.device), right[:, column : column + columns].to(flat.device)
        if flat.dtype == a.dtype == torch.float32:
            target.addmm_(a, b, alpha=scale)
            continue
        wide = torch.float32 if flat.device.type == "cpu" and a.element_size() == 2 else a.dtype  # as PEFT does
        b, height = b.to(wide), max(1, (_CPU_TILE if flat.device.type == "cpu" else _GPU_TILE) // columns)
        for tile, factor in zip(target.split(height), a.split(height), strict=True):
            product = (factor.to(wide) @ b).mul_(scale).to(a.dtype)
            tile.add_(product.to(flat.dtype) if round_first else product)


def _store_through_deepspeed(param: Tensor, value: Tensor) -> None:
    was_gathered, users = shards.is_gathered(param), param.ds_active_sub_modules
    value = value.to(param.device, param.dtype)
    if was_gathered:
        shards.empty(param)
    param.all_gather()  # swaps the shard in
    param.data, param.ds_active_sub_modules = value, set()
    param.partition(has_been_updated=True)
    param.ds_active_sub_modules = users
    if was_gathered:
        param.all_gather()
