"""PEFT's code that writes straight into an adapter's tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ds_peft_patch.adapters import state
from ds_peft_patch.engine import hooks
from ds_peft_patch.weights import write
from ds_peft_patch.weights.finding import sharded, sharded_in
from ds_peft_patch.wrapping import Call, T, wrapped


def hotswap(call: Call[T], model: nn.Module) -> T:
    members = state.adapter_members(model, getattr(model, "peft_config", ()))
    with (
        write.editing(sharded_in(members), "hot-swapping the adapter"),
        wrapped(torch.utils, "swap_tensors", _keep_marks),
    ):
        return call()


def project(call: Call[T], module: nn.Module) -> T:
    """The forward of CPT's encoder or of an OFT layer. Only the constrained kind of OFT changes its weights."""
    if isinstance(module, BaseTunerLayer):
        flags = [vars(part).get("coft") for part in module.modules()]
        if not any(any(flag.values()) if isinstance(flag, dict) else flag for flag in flags):
            return call()
    members = state.adapter_members(module, module.active_adapters) if isinstance(module, BaseTunerLayer) else module
    weights = sharded_in(members)
    hooks.fetch_with(module, weights)
    with write.editing(weights, f"running {type(module).__name__}", likely=False, optional=True):
        return call()


def _keep_marks(swap: Callable[[Tensor, Tensor], None], param: Tensor, value: Tensor) -> None:
    if weight := sharded(param):
        weight.data = value.detach().to(weight.data)
    else:
        swap(param, value)
