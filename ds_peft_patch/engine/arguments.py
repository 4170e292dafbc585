"""Lists among a module's positional arguments. DeepSpeed wraps each tensor in them, and hands the module a new list."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ds_peft_patch.wrapping import Call, T

_LENT = "_zero_patch_lists"


def in_place(call: Call[object], function: Callable[..., object], value: object) -> object:
    """In place of DeepSpeed's walk over the arguments: put the wrapped tensors into the caller's own lists."""
    result = call()
    if getattr(getattr(function, "__self__", None), "__name__", "") != "PostBackwardFunctionModule":
        return result
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    lent: list[tuple[list[object], list[object], list[object]]] = []
    result = _with_originals(value, result, lent)
    if lent:
        vars(FWD_MODULE_STACK[-1]).setdefault(_LENT, []).extend(lent)
    return result


def unwrap(call: Call[T], module: nn.Module) -> T:
    """After the forward: wherever a wrapped tensor still is, the caller gets its own back."""
    for own, wrapped, originals in reversed(vars(module).pop(_LENT, [])):
        pairs = {id(new): old for new, old in zip(wrapped, originals, strict=True)}
        own[:] = [pairs.get(id(item), item) for item in own]
    return call()


def _with_originals(own: object, copy: object, lent: list[tuple[list[object], list[object], list[object]]]) -> object:
    if not isinstance(own, list | tuple) or type(own) not in (list, tuple) or not isinstance(copy, list | tuple):
        return copy
    items = [_with_originals(old, new, lent) for old, new in zip(own, copy, strict=True)]
    if isinstance(own, tuple):
        return tuple(items)
    lent.append((own, items, list(own)))
    own[:] = items
    return own
