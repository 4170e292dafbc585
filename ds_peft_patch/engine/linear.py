"""DeepSpeed replaces `F.linear` by an autograd.Function, so that no view of the weight is saved. That is a tenth of a
LoRA step, and needless where views are saved by reference."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ds_peft_patch.engine.blocks import read_in_backward
from ds_peft_patch.runner import backward
from ds_peft_patch.weights.finding import sharded
from ds_peft_patch.wrapping import wrapped


def without_function() -> AbstractContextManager[None]:
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3

    return wrapped(LinearFunctionForZeroStage3, "apply", _linear)


def _linear(function: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The choice depends on the weight and not on who calls: a recomputation must save what the forward saved."""
    owner = sharded(weight)
    if not owner or not owner.in_block or not owner.has_copy or torch.compiler.is_compiling() or _is_cast(weight):
        return function(x, weight) if bias is None else function(x, weight, bias)
    if not torch.is_grad_enabled() or backward.is_saved_by_reference(weight):
        return _product(x, weight, bias)
    with backward.watching([owner], read_in_backward), backward.saving_by_reference():
        return _product(x, weight, bias)


def _is_cast(weight: Tensor) -> bool:
    """Autocast makes a copy, which would be saved."""
    if not torch._C._is_any_autocast_enabled():
        return False
    device = weight.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != weight.dtype


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It rounds as DeepSpeed's does."""
    if bias is None or x.dim() == 2:
        return torch._C._nn.linear(x, weight, bias)
    return torch._C._nn.linear(x, weight).add_(bias)
