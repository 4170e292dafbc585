"""DeepSpeed replaces `F.linear` by an autograd.Function, so that no view of the weight is saved. That is a tenth of a
LoRA step, and needless where views are saved by reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ds_peft_patch.patches import BLOCK_FETCH
from ds_peft_patch.step import saved
from ds_peft_patch.step.engine import all_engines
from ds_peft_patch.wrapping import wrapped

_LINEAR, _AUTOCAST = torch._C._nn.linear, torch._C._is_any_autocast_enabled


@BLOCK_FETCH.installs("deepspeed", uses=["runtime.zero.linear.LinearFunctionForZeroStage3"])
@contextmanager
def _fetching_blocks() -> Iterator[None]:
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3

    try:
        with wrapped(LinearFunctionForZeroStage3, "apply", _linear):
            yield
    finally:
        for engine in all_engines():
            engine.runner.uninstall()


def _linear(function: Callable[..., Tensor], x: Tensor, param: Tensor, bias: Tensor | None = None) -> Tensor:
    """The choice depends on the weight and not on who calls: a recomputation must save what the forward saved."""
    weight = None if is_dynamo_compiling() else param.__dict__.get("_zero_patch")
    engine = weight.engine if weight and weight.param is param and weight.is_whole else None
    block = engine.runner.block_of.get(weight) if engine else None
    if not weight or not engine or not block or (_AUTOCAST() and _is_cast(param)):
        return function(x, param) if bias is None else function(x, param, bias)
    if (block.is_resident and saved.keeps_views()) or not torch.is_grad_enabled() or saved.is_by_reference(param):
        return _LINEAR(x, param) if bias is None else _product(x, param, bias)
    with saved.watching([weight], functools.partial(engine.runner.read_in_backward, block)), saved.by_reference():
        return _product(x, param, bias)


def _is_cast(weight: Tensor) -> bool:
    """Autocast makes a copy, which would be saved."""
    device = weight.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != weight.dtype


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It rounds as DeepSpeed's does."""
    if bias is None or x.dim() == 2:
        return _LINEAR(x, weight, bias)
    return _LINEAR(x, weight).add_(bias)
