"""Patches of safetensors."""

from __future__ import annotations

from ds_peft_patch import tensors as true_tensors
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T


@names.TRUE_WEIGHTS.wraps("safetensors.torch:save_file", aliases=True)
@names.TRUE_WEIGHTS.wraps("safetensors.torch:save", aliases=True)
def save_whole_tensors(call: Call[T], tensors: dict[str, object]) -> T:
    """It takes a raw pointer to each, and those would keep the whole model on the device."""
    return true_tensors.export.with_whole_tensors(call, tensors)
