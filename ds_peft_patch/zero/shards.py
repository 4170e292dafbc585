"""The layout of a partitioned parameter, and what the plugin notes about it.

`param.data` is an empty placeholder unless the parameter is gathered. `param.ds_tensor` is this rank's one of N equal
slices of the flattened weight; the last slices end in padding, which is garbage on DeepSpeed 0.16.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

by_id: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@dataclass
class Record:
    holds: int = 0  # open holds of ours
    contexts: list[bool] = field(default_factory=list)  # open contexts that keep it whole: whether each commits
    engine: weakref.ref[Any] | None = None
    home: Tensor | None = None  # its place in the optimizer's flat buffer, while a cast has moved the shard out
    guard: Any = None  # handle of the hook that refuses a gradient which nothing would reduce


def record(param: Tensor) -> Record:
    try:
        return param._zero_patch
    except AttributeError:
        param._zero_patch = Record()
        by_id[param.ds_id] = param
        return param._zero_patch


def is_partitioned(value: object) -> bool:
    return isinstance(value, Tensor) and getattr(value, "ds_tensor", None) is not None


def has_partitioned(module: nn.Module) -> bool:
    return any(map(is_partitioned, module.parameters()))


def partitioned_in(obj: Any) -> list[Tensor]:
    """The partitioned parameters of a module, a tensor or any nesting of them, each once, in all ranks' order."""
    pending, roots, tensors = [obj], [], []
    for item in pending:
        if isinstance(item, nn.Module):
            roots.append(item)
        elif isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, Iterable) and not isinstance(item, str | bytes):
            pending.extend(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            raise TypeError(f"expected modules or parameters, got {type(item).__name__}")
    # Not parameters(), which is slower and which some models redefine.
    tensors += [param for module in modules_under(roots) for param in module._parameters.values()]
    found = {param.ds_id: param for param in tensors if is_partitioned(param)}
    return [found[ds_id] for ds_id in sorted(found)]


def modules_under(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """In the order of `modules()`, which builds every name on its way and takes several times as long."""
    found: dict[nn.Module, None] = {}
    pending: list[nn.Module | None] = [*roots][::-1]
    while pending:
        if (module := pending.pop()) is not None and module not in found:
            found[module] = None
            pending += reversed(module._modules.values())
    return list(found)


def is_gathered(param: Tensor) -> bool:
    """Whether `param.data` is whole, after waiting for a prefetch that is under way."""
    if param.ds_status.name == "INFLIGHT" and (engine := engine_of(param)):
        engine.await_prefetch(param)
    return param.ds_status.name == "AVAILABLE"


def is_missing(value: object) -> bool:
    return is_partitioned(value) and not is_gathered(value)


def is_held(param: Tensor) -> bool:
    """Whether code has asked for it to be whole, in a context or by `all_gather()`. Engines do so unasked."""
    notes = record(param)
    return is_gathered(param) and bool(notes.contexts or not (notes.holds or param.ds_persist or engine_of(param)))


def engine_of(param: Tensor) -> Any:
    reference = record(param).engine
    return reference() if reference else None


def group_of(param: Tensor) -> Any:
    return param.ds_process_group or dist.group.WORLD


def span(param: Tensor) -> tuple[int, int]:
    """The part of the flattened weight that this rank owns."""
    size = param.ds_tensor.ds_numel
    start = min(size * group_of(param).rank(), param.ds_numel)
    return start, min(start + size, param.ds_numel)


def local(param: Tensor) -> Tensor:
    """This rank's shard without its padding, as a view."""
    start, stop = span(param)
    return param.ds_tensor.data[: stop - start]


def oddity(param: Tensor) -> str:
    """What keeps the shard from being read as a plain slice, or ""."""
    if hasattr(param.ds_tensor, "ds_quant_scale"):
        return "quantized (zero_quantized_nontrainable_weights)"
    if param.ds_tensor.final_location == "nvme":
        return "offloaded to NVMe"
    if hasattr(param, "comm"):
        return "sharded by MiCS"
    return ""


def quantization(param: Tensor) -> str:
    """The scheme, if the values mean nothing without scales that a write would have to renew."""
    if hasattr(param.ds_tensor, "ds_quant_scale"):
        return "zero_quantized_nontrainable_weights"
    if any(hasattr(param, state) for state in ("quant_state", "SCB", "weight_quantized")):
        return f"{type(param).__module__.partition('.')[0]} {type(param).__name__}"
    return ""


def accelerator() -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def compute_device() -> torch.device:
    return torch.device(accelerator().current_device_name())


def fill(param: Tensor, value: Tensor) -> None:
    param.data = value
    param.ds_status = type(param.ds_status).AVAILABLE


def empty(param: Tensor, placeholder: Tensor | None = None) -> None:
    if placeholder is None or placeholder.dtype != param.dtype:
        with torch.inference_mode(False):
            placeholder = param.data.new_empty(0)
    param.data = placeholder
    param.ds_status = type(param.ds_status).NOT_AVAILABLE


def shaped_like(param: Tensor) -> Tensor:
    """A tensor of the true shape that takes no memory. NaN, so that a read of its values does not pass unseen."""
    with torch.inference_mode(False):
        return param.data.new_full((), torch.nan if param.is_floating_point() else 0).expand(param.ds_shape)


@contextmanager
def true_shapes(module: nn.Module) -> Iterator[None]:
    """For code that looks at `shape` or `numel()` and at no values. Needs no communication."""
    placeholders = [(param, param.data) for param in partitioned_in(module) if not is_gathered(param)]
    try:
        for param, _ in placeholders:
            param.data = shaped_like(param)
        yield
    finally:
        for param, placeholder in placeholders:
            if not is_gathered(param):
                empty(param, placeholder)


def source_of(tensor: object) -> Tensor | None:
    """The partitioned parameter that `tensor` is, or that `state_dict()` or `.data` has stripped of its marks."""
    if is_partitioned(tensor):
        return tensor
    if not isinstance(tensor, Tensor) or tensor.shape != (0,):
        return None
    storage = tensor.untyped_storage()._cdata  # All placeholders have one data_ptr(), but each has its own storage.
    return next((param for param in list(by_id.values()) if param.untyped_storage()._cdata == storage), None)
