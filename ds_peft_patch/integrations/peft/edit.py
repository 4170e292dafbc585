"""PEFT's code that writes straight into an adapter's tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ds_peft_patch.integrations.peft.members import adapter_members
from ds_peft_patch.patches import PEFT_EDIT
from ds_peft_patch.step import hooks
from ds_peft_patch.weights import weight_of, weights_in, write
from ds_peft_patch.wrapping import Call, T, wrapped


@PEFT_EDIT.wraps("peft.utils.hotswap:hotswap_adapter_from_state_dict", at_import=True, aliases=True)
def _hotswap(call: Call[T], model: nn.Module) -> T:
    """PEFT swaps whole tensors, and DeepSpeed's attributes would go with them."""
    members = adapter_members(model, getattr(model, "peft_config", ()))
    with (
        write.editing(weights_in(members), "hot-swapping the adapter"),
        wrapped(torch.utils, "swap_tensors", _keep_marks),
    ):
        return call()


@PEFT_EDIT.wraps("peft.tuners.cpt.model:CPTEmbedding.forward")
@PEFT_EDIT.wraps("peft:tuners.oft.layer.Linear.forward")
@PEFT_EDIT.wraps("peft:tuners.oft.layer.Conv2d.forward")
@PEFT_EDIT.wraps("peft:tuners.oft.layer.Embedding.forward", optional=True)
def _project(call: Call[T], module: nn.Module, /) -> T:
    """CPT and constrained OFT project their weights as they run, and DeepSpeed drops that with the whole copy."""
    if isinstance(module, BaseTunerLayer):
        flags = [vars(part).get("coft") for part in module.modules()]
        if not any(any(flag.values()) if isinstance(flag, dict) else flag for flag in flags):
            return call()
    members = adapter_members(module, module.active_adapters) if isinstance(module, BaseTunerLayer) else module
    weights = weights_in(members)
    hooks.fetch_with(module, weights)
    with write.editing(weights, f"running {type(module).__name__}", likely=False, optional=True):
        return call()


def _keep_marks(swap: Callable[[Tensor, Tensor], None], param: Tensor, value: Tensor) -> None:
    if weight := weight_of(param):
        weight.data = value.detach().to(weight.data)
    else:
        swap(param, value)
