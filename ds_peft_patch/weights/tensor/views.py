"""Views and shapes, worked out on the meta device with no communication."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.weights.alias import (
    Alias,
    Geometry,
    Intercepted,
    is_own_leaf,
    tensors_in,
    tracks,
    view_in,
    weight_behind,
    with_tensors,
)
from ds_peft_patch.weights.finding import weight_of
from ds_peft_patch.weights.weight import Weight

# These may give a view. One that is missing here still works, at the price of a gather.
_VIEWS = {
    "data", "detach", "T", "mT", "H", "mH", "real", "t", "transpose", "swapaxes", "permute", "movedim", "view",
    "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "expand", "expand_as",
    "narrow", "select", "diagonal", "unfold", "chunk", "split", "unbind", "contiguous", "__getitem__",
}  # fmt: skip
_CASTS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type_as", "type"}


def attempt(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result if it is a view of the first argument, or else NotImplemented."""
    if (name not in _VIEWS and name not in _CASTS) or not args or not isinstance(tensor := args[0], Intercepted):
        return NotImplemented
    weight = weight_behind(tensor)
    assert weight and isinstance(tensor, Tensor)
    if name in ("data", "detach"):
        return Alias.of(weight, getattr(tensor, "geometry", None))
    if name in _CASTS:
        if "memory_format" in kwargs:
            return NotImplemented
        result = func(probe := weight.data.new_empty(0, dtype=tensor.dtype), *args[1:], **kwargs)
        return tensor if result is probe else result if isinstance(result, str) else NotImplemented
    if (name == "__getitem__" and not _is_basic(args[1])) or is_own_leaf(tensor):
        return NotImplemented
    whole = _meta(Geometry.whole(weight)).requires_grad_(tracks(tensor))
    result = func(meta := view_in(tensor, whole), *args[1:], **kwargs)
    if any(view.untyped_storage()._cdata != whole.untyped_storage()._cdata for view in tensors_in(result)):
        return NotImplemented
    return as_aliases(result, {weight: whole}, {id(meta): tensor})


def shaped(tensor: Tensor) -> Tensor:
    """A tensor that has the true size and strides when it is asked for them. An alias does."""
    weight = weight_of(tensor) if isinstance(tensor, Intercepted) else None
    return _meta(Geometry.whole(weight)) if weight else tensor


def as_aliases(result: Any, wholes: Mapping[Weight, Tensor], given: Mapping[int, Tensor]) -> Any:
    """Turn the views of whole values in `result` into aliases. `given` holds, by id, what each argument stood for."""
    owners = {whole.untyped_storage()._cdata: weight for weight, whole in wholes.items()}

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) in given:
            return given[id(tensor)]
        is_simple = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if not is_simple or not (weight := owners.get(tensor.untyped_storage()._cdata)):
            return tensor
        flows = tensor.requires_grad and torch.is_grad_enabled()
        return Alias.of(weight, Geometry.of(tensor, wholes[weight]), tracks=flows)

    return with_tensors(result, convert)


def _meta(geometry: Geometry) -> Tensor:
    # Not torch.empty, which zero.Init replaces.
    with torch.inference_mode(False):
        return torch.empty_strided(geometry.size, geometry.stride, dtype=geometry.dtype, device="meta")


def _is_basic(index: object) -> bool:
    if isinstance(index, tuple):
        return all(map(_is_basic, index))
    parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    return all(part is None or part is Ellipsis or type(part) is int for part in parts)
