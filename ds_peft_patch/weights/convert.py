"""Changing the dtype, the device or the shape of partitioned weights."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather, write
from ds_peft_patch.weights.finding import sharded_among, sharded_in
from ds_peft_patch.weights.param import ShardedParam, seeing_placeholders
from ds_peft_patch.wrapping import Call, T, replaced


def apply(call: Call[T], module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool) -> T:
    """`Module._apply`, which converts only the placeholders. It recurses; the outermost call does the work."""
    if "deepspeed" not in sys.modules or runtime.thread.converting:
        return call()
    weights = sharded_in(module) if recurse else sharded_among(module._parameters.values())
    recast = [weight for weight in weights if fn(weight.data.new_empty(0)).dtype != weight.dtype]
    with (
        replaced(runtime.thread, "converting", True),
        casting(recast, f"casting {type(module).__name__}"),
        seeing_placeholders(),
    ):
        result = call()
    for weight in weights:
        weight.follow_device()
    return result


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `module.to(dtype)`, this leaves the buffers alone."""
    weights = [weight for weight in sharded_in(module) if weight.dtype.is_floating_point and weight.dtype != dtype]
    cast(dict.fromkeys(weights, dtype), f"casting {type(module).__name__}")


def cast(dtypes: dict[ShardedParam, torch.dtype], what: str) -> None:
    with casting(list(dtypes), what):
        for weight, dtype in dtypes.items():
            weight.data = weight.data.to(dtype)


@contextmanager
def casting(weights: Sequence[ShardedParam], what: str) -> Iterator[None]:
    """The shards of `weights` follow whatever dtype the block gives the parameters."""
    if odd := [weight.format.value for weight in weights if not weight.is_plain]:
        raise UnsupportedError(f"{what} would change weights that are {odd[0]}.\nLoad the model in the wanted dtype.")
    cut_aliases(weights, what)
    with write.writing(weights, what) as agreed:
        yield
        for weight in weights if agreed else ():
            weight.cast_shard()


def reshape(weight: ShardedParam, value: Tensor, what: str) -> None:
    """Give a weight a `value` of another shape. An engine has laid out its buffers for the old one."""
    if weight.engine or weight.quantization or not weight.is_plain:
        write.refuse_other_shape({weight: value}, what)
    cut_aliases([weight], what)
    with write.writing([weight], f"{what}, to make its shape {tuple(value.shape)}"):
        weight.partition_anew(value)


def cut_aliases(weights: Sequence[ShardedParam], what: str) -> None:
    """These weights get new memory. As in torch, views and state dicts that were taken before keep the old values."""
    for weight in weights:
        if aliases := list(weight.aliases.values()):
            (value,) = gather.read([weight], what)
            value = value.clone() if weight.is_gathered else value
            for alias in aliases:
                alias.source = value
            weight.aliases.clear()
