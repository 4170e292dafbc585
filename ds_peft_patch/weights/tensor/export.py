"""Weights and aliases on their way out of torch: into pickles, files, NumPy and text."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor, nn

from ds_peft_patch.weights import gather, transfer
from ds_peft_patch.weights.alias import Alias, Intercepted, tracks, view_in, weight_behind
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import callers, views, whole
from ds_peft_patch.weights.weight import Weight

if TYPE_CHECKING:
    from numpy import ndarray

_EXPORT = "export"


def on_cpu(tensor: Tensor) -> Tensor:
    """For saving. The device holds one weight at a time, and tied entries still share their memory."""
    with raw(), torch.no_grad():
        tensor = whole.as_ordinary(tensor)
        if not isinstance(tensor, Intercepted) or not (weight := weight_behind(tensor)):
            return tensor.detach()
        if (value := whole.recall(_EXPORT, weight)) is None:
            value = _unpadded(weight, "cpu")
            whole.remember(_EXPORT, weight, value)
        return view_in(tensor, value)


def bring_to_cpu(aliases: Iterable[Alias]) -> list[Tensor]:
    """Ahead of `on_cpu` for each, in batches. The result must be kept until then."""
    found = dict.fromkeys(filter(None, map(weight_behind, aliases)))
    released = [weight for weight in found if weight.is_released and weight not in Weights.current.exposed]
    values = []
    for batch in transfer.batches((weight, weight.nbytes) for weight in released):
        for weight, value in zip(batch, gather.read(batch, "saving weights", "cpu"), strict=True):
            values.append(value if value.untyped_storage().nbytes() == weight.nbytes else value.clone())
            whole.remember(_EXPORT, weight, values[-1])
    return values


def for_hashing(tensor: Tensor) -> Tensor:
    """What stands for a weight in a fingerprint, such as `Dataset.map` takes: a checksum of each shard."""
    weight = weight_behind(tensor) if isinstance(tensor, Intercepted) else None
    if not weight or not weight.is_plain:
        return whole.values_of(tensor)
    sums = transfer.channel_of(weight).summarize("hashing a weight", weight.id, "checksum")
    return torch.asarray([*weight.shape, *sums], dtype=torch.float64, device="cpu")


def reduce(tensor: Tensor, protocol: SupportsIndex) -> Any:
    """`__reduce_ex__`. The pickle is that of an ordinary tensor or parameter, and loads without the plugin."""
    if callers.role() is callers.Role.HASHER:
        return list, (for_hashing(tensor).tolist(),)
    value = on_cpu(tensor)
    if isinstance(tensor, Alias):
        return value.requires_grad_(tracks(tensor)).__reduce_ex__(protocol)
    return nn.Parameter(value, tracks(tensor)).__reduce_ex__(protocol)


def deepcopy(alias: Alias, memo: dict[int, Any]) -> Tensor:
    if id(alias) not in memo:
        if weight := weight_behind(alias):
            if id(weight) not in memo:
                memo[id(weight)] = _unpadded(weight, weight.device)
            memo[id(alias)] = view_in(alias, memo[id(weight)]).detach()
        else:
            memo[id(alias)] = whole.values_of(alias).clone()
    return memo[id(alias)]


def describe(tensor: Tensor, **options: Any) -> str:
    """`repr`. Debuggers and loggers call it on any rank at any time, so it never communicates."""
    with raw():
        weight = weight_behind(tensor)
        if not weight or weight.is_whole:
            return repr(whole.values_of(tensor).requires_grad_(tracks(tensor)))
        suffix = ", requires_grad=True" if tracks(tensor) else ""
        shape = tuple(views.shaped(tensor).shape)
        return f"tensor(<partitioned>, size={shape}, dtype={tensor.dtype}, device='{tensor.device}'{suffix})"


def _format(tensor: Tensor, spec: str) -> str:
    return describe(tensor) if views.shaped(tensor).dim() and not spec else format(whole.values_of(tensor), spec)


def _numpy(tensor: Tensor, **options: Any) -> ndarray:
    return _read_only(
        whole.values_of(tensor).requires_grad_(tracks(tensor) and torch.is_grad_enabled()).numpy(**options)
    )


def _array(tensor: Tensor, dtype: Any = None) -> ndarray:
    return _numpy(tensor) if dtype is None else _numpy(tensor).astype(dtype, copy=False)


def _read_only(array: ndarray) -> ndarray:
    array.flags.writeable = False  # A write to it could not reach the shards.
    return array


def _unpadded(weight: Weight, device: torch.device | str) -> Tensor:
    value = whole.values_of(Alias.of(weight))
    return value.to(device, copy=value.untyped_storage().nbytes() != weight.nbytes)


HANDLERS: dict[str, Callable[..., Any]] = {
    "__repr__": describe,
    "__format__": _format,
    "numpy": _numpy,
    "__array__": _array,
}
