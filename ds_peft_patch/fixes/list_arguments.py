"""Lists among a module's positional arguments. DeepSpeed wraps each tensor in them, and hands the module a new list.

What the module writes into that is lost, such as a causal video VAE's cache.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from ds_peft_patch.patches import LIST_ARGUMENTS
from ds_peft_patch.upstream import OFFLOAD, ZERO
from ds_peft_patch.wrapping import Call, T

_CHANGED = "_zero_patch_lists"
_Change = tuple[list[object], list[object], list[object]]  # the caller's list, its new items, and its old ones


@LIST_ARGUMENTS.wraps(f"{ZERO}.parameter_offload.apply_to_tensors_only")
def _in_place(call: Call[object], function: Callable[..., object], value: object) -> object:
    """In place of DeepSpeed's walk over the arguments: put the wrapped tensors into the caller's own lists."""
    result = call()
    if getattr(getattr(function, "__self__", None), "__name__", "") != "PostBackwardFunctionModule":
        return result
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    changed: list[_Change] = []
    result = _with_originals(value, result, changed)
    if changed:
        vars(FWD_MODULE_STACK[-1]).setdefault(_CHANGED, []).extend(changed)
    return result


@LIST_ARGUMENTS.wraps(f"{OFFLOAD}.post_sub_module_forward_function")
def _unwrap(call: Call[T], sub_module: nn.Module) -> T:
    """After the forward: wherever a wrapped tensor still is, the caller gets its own back."""
    for own, wrapped, originals in reversed(vars(sub_module).pop(_CHANGED, [])):
        pairs = {id(new): old for new, old in zip(wrapped, originals, strict=True)}
        own[:] = [pairs.get(id(item), item) for item in own]
    return call()


def _with_originals(own: object, copy: object, changed: list[_Change]) -> object:
    if not isinstance(own, list | tuple) or type(own) not in (list, tuple) or not isinstance(copy, list | tuple):
        return copy
    items = [_with_originals(old, new, changed) for old, new in zip(own, copy, strict=True)]
    if isinstance(own, tuple):
        return tuple(items)
    changed.append((own, items, list(own)))
    own[:] = items
    return own
