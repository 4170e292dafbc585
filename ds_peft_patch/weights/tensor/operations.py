"""Choosing the cheapest right way to run an operation on weights and aliases. The last resort is `whole.run`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.weights.alias import Alias, Intercepted, tensors_in, weight_behind, with_tensors
from ds_peft_patch.weights.finding import weight_of, weights_among
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.tensor import (
    autograd,
    callers,
    export,
    gradients,
    pointers,
    rebinding,
    shardwise,
    statistics,
    views,
    whole,
)
from ds_peft_patch.weights.weight import placeholders, stand_in

Function = Callable[..., Any]

# What the parameter or the alias itself knows. So it is with every property but those below.
_OWN = {
    "requires_grad_", "detach_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "element_size",
    "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "is_pinned", "is_shared",
    "share_memory_", "get_device", "record_stream", "has_names", "_is_view", "_is_zerotensor", "new_empty",
    "new_zeros", "new_ones", "new_full", "new_empty_strided", "_has_compatible_shallow_copy_type", "__dir__",
    "__dlpack_device__", "__hash__", "__setstate__",
}  # fmt: skip
_SHAPES = {
    "shape", "ndim", "nbytes", "names", "size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset",
    "is_contiguous", "is_same_size", "dim_order", "__len__",
}  # fmt: skip
_GRAPH = {"requires_grad", "is_leaf", "grad_fn"}
_PROPERTIES = {*_SHAPES, "data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
# Operations that look only at the shape, dtype and device of the argument in this position.
_TEMPLATES = {
    **dict.fromkeys(["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"], 0),
    **dict.fromkeys(["randint_like", "new_tensor", "new"], 0),
    **dict.fromkeys(["to", "type_as", "view_as", "reshape_as", "expand_as"], 1),
}


def on_function(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`__torch_function__`."""
    name, is_own = _classify(func)
    if is_own and not (name in _GRAPH and getattr(args[0], "tracks", False)):
        with raw():
            return func(*args, **kwargs)
    intercepted = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, Intercepted)]
    if (role := callers.role()) is callers.Role.HASHER and name not in _SHAPES:
        return func(*with_tensors(args, export.for_hashing), **kwargs)
    # A script may also have freed a weight by taking its shard away.
    only_placeholders = role is callers.Role.DEEPSPEED or not any(map(weight_behind, intercepted))
    if name in _TEMPLATES and name.endswith("_like"):
        only_placeholders = only_placeholders or callers.builds_optimizer()
    if only_placeholders and not any(isinstance(tensor, Alias) for tensor in intercepted):
        with placeholders([] if name in _SHAPES or func.__name__ == "__set__" else weights_among(intercepted)):
            return func(*args, **kwargs)
    with raw():
        if name in _SHAPES:
            return func(*with_tensors(args, views.shaped), **kwargs)
        if name in ("data", "detach") and func.__name__ != "__set__" and (weight := weight_of(args[0])):
            return Alias.of(weight)
        if name in _GRAPH:
            return func(autograd.any_view(), *args[1:])
        if name == "data" and func.__name__ == "__set__":
            return rebinding.rebind(*args)
        if func in (torch.autograd.grad, torch.autograd.backward):
            return autograd.with_inputs(func, args, kwargs, intercepted)
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            # Only the operator underneath says which arguments it overwrites, and it comes to `on_operator`.
            return func(*with_tensors(args, _as_alias), **with_tensors(kwargs, _as_alias))
        return _on_values(name, func, args, kwargs)


def on_operator(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`__torch_dispatch__`, where compiled code ends up with an alias."""
    with raw():
        if func.namespace == "c10d":
            return whole.collective(func, args, kwargs)
        return _on_values(func.overloadpacket.__name__, func, args, kwargs)


def _on_values(name: str, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) > (position := _TEMPLATES.get(name, len(args))) and isinstance(args[position], Intercepted):
        template = stand_in(views.shaped(args[position]).shape, args[position])
        args = [*args[:position], template, *args[position + 1 :]]
    if name in export.HANDLERS and isinstance(args[0], Intercepted):
        return export.HANDLERS[name](*args, **kwargs)
    tensors = tensors_in((args, kwargs))
    if any(map(whole.has_values, tensors)):
        args, kwargs = with_tensors((args, kwargs), whole.as_ordinary)
        tensors = tensors_in((args, kwargs))
    if not any(isinstance(tensor, Intercepted) for tensor in tensors):
        return func(*args, **kwargs)
    if name in pointers.NAMES:
        return pointers.take(name, func, args, kwargs)
    for shortcut in (views.attempt, gradients.attempt, shardwise.attempt, statistics.attempt):
        if (result := shortcut(name, func, args, kwargs)) is not NotImplemented:
            return result
    return whole.run(name, func, args, kwargs)


def _as_alias(tensor: Tensor) -> Tensor:
    weight = weight_behind(tensor) if isinstance(tensor, Intercepted) else None
    return Alias.of(weight) if weight and not isinstance(tensor, Alias) else tensor


@functools.lru_cache(maxsize=4096)
def _classify(func: Function) -> tuple[str, bool]:
    """The operation's name, and whether the tensor itself can answer it."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name, name in _OWN
    descriptor = func.__self__  # type: ignore[attr-defined]
    name = getattr(descriptor, "fget", descriptor).__name__
    return name, name not in _PROPERTIES
