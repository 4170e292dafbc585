"""Backward through a model without an engine: gather each weight again instead of keeping it from the forward."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather
from ds_peft_patch.weights.finding import sharded
from ds_peft_patch.weights.param import ShardedParam

_HookPair = tuple[Callable[[Tensor], object], Callable[[object], Tensor]]


class _WeightView(NamedTuple):
    weight: ShardedParam
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Hooks:
    """Saves a view of a gathered weight by reference, and leaves all else to the hooks that were in force."""

    def __init__(self, outer: _HookPair | None) -> None:
        self.held, self.outer = runtime.thread.held_storages, outer

    def pack(self, tensor: Tensor) -> object:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            for weight in self.held.get(tensor.untyped_storage()._cdata, ()):
                offset = tensor.storage_offset() - weight.data.storage_offset()
                if tensor.dtype == weight.dtype and 0 <= offset < weight.numel:
                    return _WeightView(weight, tensor.size(), tensor.stride(), offset)
        if self.outer:
            return self.outer[0](tensor)
        # An engine's parameter must stay itself, to be emptied and refilled. Others would form a reference cycle.
        return _Kept(tensor if sharded(tensor) else tensor.detach(), tensor._version)

    def unpack(self, packed: object) -> Tensor:
        if isinstance(packed, _WeightView):
            (value,) = gather.read([packed.weight], "in backward through a model that has no engine")
            return value.as_strided(packed.size, packed.stride, value.storage_offset() + packed.offset)
        if self.outer:
            return self.outer[1](packed)
        assert isinstance(packed, _Kept)
        tensor, version = packed
        if tensor._version != version:  # Hooks switch off autograd's own check.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; expected version {version}"
            )
        return tensor


def saving_by_reference(outermost: bool) -> AbstractContextManager[None]:
    if not torch.is_grad_enabled() or not torch._C._autograd._saved_tensors_hooks_is_enabled():
        return nullcontext()
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # not in older torch
    outer = top(True) if top else None
    if isinstance(getattr(outer and outer[0], "__self__", None), _Hooks) or not (top or outermost):
        return nullcontext()
    hooks = _Hooks(outer)  # Over gradient checkpointing's hooks, which still get every activation.
    return torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack)


def for_recomputation(weight: ShardedParam) -> nn.Parameter:
    """A whole copy of a weight that checkpointed code reads in backward, outside the forward of any module."""
    value = nn.Parameter(gather.read([weight], "recomputing a checkpointed layer")[0], weight.param.requires_grad)
    if value.requires_grad:
        value.register_hook(lambda _: weight.refuse_gradient("a checkpointed layer"))
    return value
