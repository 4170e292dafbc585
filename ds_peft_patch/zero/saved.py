"""Backward through a model without an engine: gather each weight again instead of keeping it from the forward."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.zero import reads, shards


class _WeightView(NamedTuple):
    param: Tensor
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Hooks:
    """Saves a view of a gathered weight by reference, and leaves all else to the hooks that were in force."""

    def __init__(self, weights: dict[int, list[Tensor]], outer: Any) -> None:
        self.weights, self.outer = weights, outer

    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            for param in self.weights.get(tensor.untyped_storage()._cdata, ()):
                offset = tensor.storage_offset() - param.storage_offset()
                if tensor.dtype == param.dtype and 0 <= offset < param.ds_numel:
                    return _WeightView(param, tensor.size(), tensor.stride(), offset)
        if self.outer:
            return self.outer[0](tensor)
        # An engine's parameter must stay itself, to be emptied and refilled. Others would form a reference cycle.
        return (tensor if shards.is_partitioned(tensor) else tensor.detach()), tensor._version

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _WeightView):
            (value,) = reads.read([packed.param], "in backward through a model that has no engine")
            return value.as_strided(packed.size, packed.stride, value.storage_offset() + packed.offset)
        if self.outer:
            return self.outer[1](packed)
        tensor, version = packed
        if tensor._version != version:  # Hooks switch off autograd's own check.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; expected version {version}"
            )
        return tensor


def by_reference(weights: dict[int, list[Tensor]], outermost: bool) -> AbstractContextManager[Any]:
    """`weights` maps the storage of each gathered weight to its parameters."""
    if not torch.is_grad_enabled() or not torch._C._autograd._saved_tensors_hooks_is_enabled():
        return nullcontext()
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # not in older torch
    outer = top(True) if top else None
    if isinstance(getattr(outer and outer[0], "__self__", None), _Hooks) or not (top or outermost):
        return nullcontext()
    hooks = _Hooks(weights, outer)  # Over gradient checkpointing's hooks, which still get every activation.
    return torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack)


def for_recomputation(param: Tensor) -> Tensor:
    """A whole stand-in for a weight that checkpointed code reads in backward, outside the forward of any module."""
    value = torch.nn.Parameter(reads.read([param], "recomputing a checkpointed layer")[0], param.requires_grad)
    if param.requires_grad:
        value.register_hook(lambda _: refuse_gradient(param, "a checkpointed layer"))
    return value


def guard(param: Tensor, owner: str) -> None:
    """Refuse a gradient for `param` when one arrives. Many reference models are never frozen, and never get one."""
    record = shards.record(param)
    if param.requires_grad and torch.is_grad_enabled() and not record.guard and not shards.engine_of(param):
        record.guard = param.register_hook(lambda _: refuse_gradient(param, owner))


def refuse_gradient(param: Tensor, owner: str) -> None:
    if shards.is_held(param):  # Whole by the user's own gather, it gets a whole gradient without the plugin too.
        return
    raise UnsupportedError(
        f"backward reached a trainable partitioned weight of {owner}, shape {tuple(param.ds_shape)}, but no DeepSpeed "
        "engine will reduce its gradient.\nFreeze the model with requires_grad_(False), run it under torch.no_grad(), "
        "or pass it to deepspeed.initialize."
    )
