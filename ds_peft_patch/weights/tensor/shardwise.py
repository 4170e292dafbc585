"""Elementwise writes, such as an EMA or a clamp. Each rank works on its own shards, and no weight moves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.ranks.protocol import digest
from ds_peft_patch.weights import gather, storing, transfer, write
from ds_peft_patch.weights.alias import Intercepted, source_of
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.partials import fingerprint
from ds_peft_patch.weights.state import thread
from ds_peft_patch.weights.tensor import autograd
from ds_peft_patch.weights.weight import Weight

_FOREACH = "_foreach_"
_ELEMENTWISE = {
    "add_", "sub_", "subtract_", "mul_", "multiply_", "div_", "divide_", "true_divide_", "pow_", "lerp_", "addcmul_",
    "addcdiv_", "copy_", "fill_", "zero_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "maximum_", "minimum_",
    "neg_", "abs_", "sign_", "sqrt_", "square_", "round_", "nan_to_num_", "masked_fill_", "__iadd__", "__isub__",
    "__imul__", "__itruediv__", "__idiv__", "__ipow__",
}  # fmt: skip


class _Write:
    """The part of an operation that concerns one weight."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values  # the target, then the other arguments
        self.weights = [source_of(value) if isinstance(value, Intercepted) else None for value in values]

    @property
    def target(self) -> Weight:
        assert self.weights[0]
        return self.weights[0]

    def fits(self) -> bool:
        if not (target := self.weights[0]):
            return False
        for value, weight in zip(self.values, self.weights, strict=True):
            if weight:
                alike = weight is target or (weight.shape == target.shape and weight.group is target.group)
                fits = alike and _has_true_shard(weight)
            elif isinstance(value, Tensor):
                dense = not isinstance(value, Intercepted) and value.layout == torch.strided and not value.is_meta
                fits = dense and value.shape in ((), target.shape)
            else:
                fits = value is None or isinstance(value, Number | str)
            if not fits:
                return False
        return True

    def identity(self) -> list[object]:
        """Something short that is equal on ranks whose arguments are."""
        return [
            (weight.id, weight.factor)
            if weight
            else (value.dtype, fingerprint(value))
            if isinstance(value, Tensor)
            else value
            for value, weight in zip(self.values, self.weights, strict=True)
        ]

    def on_shards(self) -> list[Any]:
        pairs = zip(self.values, self.weights, strict=True)
        own = [weight.true_values(weight.shard) if weight else value for value, weight in pairs]
        for index, value in enumerate(own):
            if index and isinstance(value, Tensor):
                whole = value.dim() and not self.weights[index]
                own[index] = (value.reshape(-1)[slice(*self.target.span)] if whole else value).to(own[0].device)
        return own

    def on_copies(self, what: str) -> list[Any]:
        pairs = zip(self.values[1:], self.weights[1:], strict=True)
        return [self.target.data, *(gather.read([weight], what)[0] if weight else value for value, weight in pairs)]


def attempt(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result, or NotImplemented if the operation needs whole weights. All ranks come to the same answer."""
    if name.removeprefix(_FOREACH) not in _ELEMENTWISE or not args:
        return NotImplemented
    given = [*args, *kwargs.values()]
    listed = [name.startswith(_FOREACH) and isinstance(value, list | tuple) for value in given]
    if len(lengths := {len(value) for value, is_list in zip(given, listed, strict=True) if is_list} or {1}) > 1:
        return NotImplemented
    writes = [
        _Write([value[index] if is_list else value for value, is_list in zip(given, listed, strict=True)])
        for index in range(lengths.pop())
    ]
    if not writes or not all(part.fits() and part.target.group is writes[0].target.group for part in writes):
        return NotImplemented
    autograd.refuse_write_in_graph([part.values[0] for part in writes])
    what, channel = f"changing a partitioned weight with {name}", transfer.channel_of(writes[0].target)
    write.keep_pointer_writes(weight for part in writes for weight in part.weights if weight)
    # A small weight that stays whole has its copy changed in the same way.
    copies = [part.on_copies(what) if part.target.await_whole() else None for part in writes]
    ids, amount = [part.target.id for part in writes], digest((name, list(kwargs), [w.identity() for w in writes]))
    with write.changing([writes[0].target]):
        optional = bool(thread.deferred) or isinstance(writes[0].target, Gradient)
        reply = channel.write(what, "shardwise", ids, amount=amount, optional=optional)
        if not reply.agreed or len(set(reply.amounts)) > 1:
            return NotImplemented
        for part, whole in zip(writes, copies, strict=True):
            own = [v.detach() if isinstance(v, Tensor) and v.requires_grad else v for v in whole or part.on_shards()]
            values = [[value] if is_list else value for value, is_list in zip(own, listed, strict=True)]
            func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
            if isinstance(part.target, Gradient):
                part.target.put(own[0])
            elif whole:
                storing.store(part.target, whole[0], keep_precision=name != "copy_")
            else:
                storing.shard_changed(part.target, keep_precision=name != "copy_")
    return args[0]


def _has_true_shard(weight: Weight) -> bool:
    shard, plain = weight.padded_shard, weight.is_plain and not weight.quantization and weight.twins is None
    alike = shard.dtype == weight.dtype or isinstance(weight, Gradient)
    return plain and alike and shard.numel() == weight.shard_numel
