"""Tensors that stand for a partitioned weight and hold none of its values. `tensor` gives them their behaviour."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ds_peft_patch.weights.finding import weight_of
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.weight import Weight

_CONTAINERS = (list, tuple, dict)


class Intercepted:
    """The base of `Alias`, and of the class that a partitioned parameter has while it is not in use."""

    __slots__ = ()


class Geometry(NamedTuple):
    """Where a view lies in a whole weight."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, view: Tensor, whole: Tensor) -> Geometry:
        offset = view.storage_offset() - whole.storage_offset() * whole.element_size() // view.element_size()
        return cls(tuple(view.shape), view.stride(), int(offset), view.dtype)

    @classmethod
    def whole(cls, weight: Weight) -> Geometry:
        return _contiguous(weight.shape, weight.dtype)

    def view_in(self, whole: Tensor) -> Tensor:
        if self == (whole.shape, whole.stride(), 0, whole.dtype):
            return whole
        if self.dtype != whole.dtype:
            whole = whole.view(-1).view(self.dtype)
        return whole.as_strided(self.size, self.stride, whole.storage_offset() + self.offset)


@functools.lru_cache(maxsize=1024)
def _contiguous(shape: torch.Size, dtype: torch.dtype) -> Geometry:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return Geometry(tuple(shape), tuple(reversed(strides[:-1])), 0, dtype)


class Alias(Intercepted, Tensor):
    """What `.data`, `detach()`, a slice or an entry of `state_dict()` is: a view that follows its weight."""

    behaving: ClassVar[type[Alias]]  # the subclass that runs operations
    source: Weight | Tensor  # a tensor once the weight has been given other memory
    geometry: Geometry
    covers_weight: bool
    tracks: bool  # whether gradients flow through it to the weight

    def __init_subclass__(cls) -> None:
        Alias.behaving = cls

    @classmethod
    def of(cls, weight: Weight, geometry: Geometry | None = None, *, tracks: bool = False) -> Alias:
        whole = Geometry.whole(weight)
        size, stride, offset, dtype = geometry = geometry or whole
        with torch._C._InferenceMode(False):
            alias = Tensor._make_wrapper_subclass(cls.behaving, size, stride, offset, dtype=dtype, device=weight.device)
        torch._C._set_throw_on_mutable_data_ptr(alias)
        alias.source, alias.geometry, alias.covers_weight, alias.tracks = weight, geometry, geometry == whole, tracks
        weight.aliases[id(alias)] = alias
        return alias


def weight_behind(tensor: object) -> Weight | None:
    """The weight that `tensor` is, or is a view of."""
    if isinstance(tensor, Alias):
        return tensor.source if isinstance(tensor.source, Weight) else None
    return weight_of(tensor)


def source_of(tensor: object) -> Weight | None:
    """The weight that `tensor` is, or stands for as a whole."""
    return None if isinstance(tensor, Alias) and not tensor.covers_weight else weight_behind(tensor)


def view_in(tensor: Tensor, whole: Tensor) -> Tensor:
    """What `tensor` stands for, given the whole value of its weight."""
    return tensor.geometry.view_in(whole) if isinstance(tensor, Alias) else whole


def tracks(tensor: Tensor) -> bool:
    """Whether gradients flow through `tensor` to its weight."""
    with raw():
        return tensor.tracks if isinstance(tensor, Alias) else tensor.requires_grad


def is_own_leaf(tensor: Tensor) -> bool:
    """Whether it is an alias that collects a gradient for itself, as `p.detach().requires_grad_()` does."""
    with raw():
        return isinstance(tensor, Alias) and tensor.requires_grad


def tensors_in(value: object) -> list[Any]:
    """The tensors in nested lists, tuples and dicts."""
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _CONTAINERS):
            found += tensors_in(item)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def with_tensors(value: Any, change: Callable[[Tensor], object]) -> Any:
    """`value` with `change` applied to the tensors in it. A container that it leaves alone stays the same object."""
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, _CONTAINERS) or not value:
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [with_tensors(item, change) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return getattr(type(value), "_make", type(value))(new)
