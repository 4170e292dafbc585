"""PEFT's code that writes straight into an adapter's tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ds_peft_patch.adapters import state
from ds_peft_patch.engine import hooks
from ds_peft_patch.weights import write
from ds_peft_patch.weights.param import sharded, sharded_in
from ds_peft_patch.wrapping import Call, T, wrapped


def rewrite(call: Call[T], model: nn.Module) -> T:
    """The call writes into the adapters of `model`, or into `model` itself if that is a prompt encoder."""
    members = state.adapter_members(model, model.peft_config) if hasattr(model, "peft_config") else model
    with (
        write.editing(sharded_in(members), f"changing the adapter in {call.function.__name__}"),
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
    """Hot-swapping swaps whole tensors, and DeepSpeed's attributes would go with them."""
    if weight := sharded(param):
        weight.data = value.detach().to(weight.data)
    else:
        swap(param, value)
