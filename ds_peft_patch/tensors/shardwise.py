"""Elementwise writes, such as an EMA or a clamp. Each rank works on its own shards, and no weight moves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import autograd
from ds_peft_patch.weights import gather, transfer, write
from ds_peft_patch.weights.alias import Intercepted, source_of, tensors_in, with_tensors
from ds_peft_patch.weights.param import ShardedParam

_FOREACH = "_foreach_"
_ELEMENTWISE = {
    "add_", "sub_", "subtract_", "mul_", "multiply_", "div_", "divide_", "true_divide_", "pow_", "lerp_", "addcmul_",
    "addcdiv_", "copy_", "fill_", "zero_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "maximum_", "minimum_",
    "neg_", "abs_", "sign_", "sqrt_", "square_", "round_", "nan_to_num_", "masked_fill_", "__iadd__", "__isub__",
    "__imul__", "__itruediv__", "__idiv__", "__ipow__",
}  # fmt: skip


class _Write(NamedTuple):
    """The part of an operation that concerns one weight."""

    target: ShardedParam
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))[1:]


def attempt(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result, or NotImplemented if the operation needs whole weights. All ranks come to the same answer."""
    if name.removeprefix(_FOREACH) not in _ELEMENTWISE or not args or not (writes := _split(name, args, kwargs)):
        return NotImplemented
    autograd.refuse_write_in_graph(tensors_in(args[0]))
    what, targets = f"changing a partitioned weight with {name}", [part.target for part in writes]
    channel, *others = transfer.by_channel(targets)
    if others:
        return NotImplemented
    write.keep_pointer_writes(filter(None, map(source_of, tensors_in((args, kwargs)))))
    # A small weight that stays gathered has its copy changed in the same way.
    on_copies = [_on_copies(part, what) if part.target.is_gathered else None for part in writes]
    amount = digest([with_tensors((part.args, part.kwargs), _identify) for part in writes])
    with write.changing(targets), torch.no_grad():
        ids, optional = [weight.id for weight in targets], bool(runtime.thread.deferred)
        reply = channel.write(what, "shardwise", ids, amount=digest((name, amount)), optional=optional)
        if not reply.agreed or len(set(reply.amounts)) > 1:
            return NotImplemented
        for part, whole in zip(writes, on_copies, strict=True):
            part_args, part_kwargs = whole or _on_shards(part)
            func(*part_args, **part_kwargs)
            if whole:
                part.target.store(part.target.data, keep_precision=name != "copy_")
            else:
                part.target.shard_changed(keep_precision=name != "copy_")
    return args[0]


def _split(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[_Write]:
    """One write for each target, or none unless all can be made on shards."""
    parts = [args]
    if name.startswith(_FOREACH):
        if any(len(arg) != len(args[0]) for arg in args if isinstance(arg, list | tuple)) or tensors_in(kwargs):
            return []
        parts = [[[a[index]] if isinstance(a, list | tuple) else a for a in args] for index in range(len(args[0]))]
    writes = []
    for part in parts:
        first = next(iter(tensors_in(part[0])), None)
        if not isinstance(first, Intercepted) or not (target := source_of(first)) or not _has_true_shard(target):
            return []
        writes.append(_Write(target, part, kwargs))
    return writes if all(_fits(operand, part.target) for part in writes for operand in part.operands) else []


def _has_true_shard(weight: ShardedParam) -> bool:
    plain = weight.is_plain and not weight.quantization and not weight.has_twins
    return plain and weight.padded_shard.dtype == weight.dtype and len(weight.padded_shard) == weight.shard_numel


def _fits(operand: Tensor, target: ShardedParam) -> bool:
    if not isinstance(operand, Intercepted):
        return operand.layout == torch.strided and not operand.is_meta and operand.shape in ((), target.shape)
    weight = source_of(operand)
    return bool(weight and _has_true_shard(weight) and (weight.shape, weight.span) == (target.shape, target.span))


def _identify(tensor: Tensor) -> object:
    """Something short that is equal on ranks whose tensors are."""
    weight = source_of(tensor) if isinstance(tensor, Intercepted) else None
    return weight.id if weight else (str(tensor.dtype), write.fingerprint(tensor))


def _on_shards(part: _Write) -> Any:
    (start, stop), device = part.target.span, part.target.padded_shard.device

    def own(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Intercepted) and (weight := source_of(tensor)):
            return weight.shard.to(device)
        return (tensor.reshape(-1)[start:stop] if tensor.dim() else tensor).to(device)

    return with_tensors((part.args, part.kwargs), own)


def _on_copies(part: _Write, what: str) -> Any:
    def whole(tensor: Tensor) -> Tensor:
        weight = source_of(tensor) if isinstance(tensor, Intercepted) else None
        return gather.read([weight], what)[0] if weight else tensor

    return with_tensors((part.args, part.kwargs), whole)
