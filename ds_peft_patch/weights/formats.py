"""The forms that a shard can take. Only a plain one can be read and written as a slice of the flattened weight."""

from __future__ import annotations

from enum import Enum

from torch import nn


class Format(Enum):
    """Each value completes "the weights are ..."."""

    PLAIN = "plain"
    QUANTIZED = "quantized (zero_quantized_nontrainable_weights)"
    NVME = "offloaded to NVMe"
    MICS = "sharded by MiCS"


def format_of(param: nn.Parameter) -> Format:
    if hasattr(param.ds_tensor, "ds_quant_scale"):
        return Format.QUANTIZED
    if param.ds_tensor.final_location == "nvme":
        return Format.NVME
    return Format.MICS if hasattr(param, "comm") else Format.PLAIN


def quantization_of(param: nn.Parameter) -> str:
    """The scheme, if the values mean nothing without scales that a write would have to renew."""
    if hasattr(param.ds_tensor, "ds_quant_scale"):
        return "zero_quantized_nontrainable_weights"
    if not vars(param).keys().isdisjoint(("quant_state", "SCB", "weight_quantized")):
        return f"{type(param).__module__.partition('.')[0]} {type(param).__name__}"
    return ""
