"""How a weight is cut into shards, and the forms that a shard can take."""

from __future__ import annotations

import functools
import inspect
from enum import Enum
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_peft_patch.upstream import Init

raw = torch._C.DisableTorchFunctionSubclass  # torch's switch, by which this package gets past its own interception
_DATA = torch._C.TensorBase.data


class Format(Enum):
    """Only a plain shard is a slice of the flattened weight. Each value completes "the weights are ..."."""

    PLAIN = "plain"
    QUANTIZED = "quantized (zero_quantized_nontrainable_weights)"
    NVME = "offloaded to NVMe"
    MICS = "sharded by MiCS"


def of_param(path: str) -> Any:
    """A property that runs no Python. A step reads these ten thousand times."""
    return property(attrgetter(f"param.{path}"))


class Shards:
    """Each rank has one of N equal slices of the flattened weight. The last end in padding, on 0.16 of garbage."""

    param: nn.Parameter
    shape: torch.Size = of_param("ds_shape")
    numel: int = of_param("ds_numel")
    shard_numel: int = of_param("ds_tensor.ds_numel")  # with the padding, and so the same on all ranks
    stored: Tensor = of_param("ds_tensor")  # `padded_shard` without the cost of a view, to copy from at once

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def dtype(self) -> torch.dtype:
        with raw():
            return self.param.dtype

    @property
    def device(self) -> torch.device:
        """Where the whole weight goes. An offloaded shard is elsewhere."""
        with raw():
            return self.param.device

    @functools.cached_property
    def init(self) -> Init:
        """The zero.Init that partitioned it, which only the closures that it left on the parameter know."""
        return inspect.getclosurevars(self.param.convert_to_zero_parameters).nonlocals["self"]

    @property
    def rank_device(self) -> torch.device:
        """Where its collectives run."""
        return self.init.local_device

    @property
    def group(self) -> dist.ProcessGroup:
        return self.param.ds_process_group or dist.group.WORLD

    @property
    def format(self) -> Format:
        if hasattr(self.param.ds_tensor, "ds_quant_scale"):
            return Format.QUANTIZED
        if self.param.ds_tensor.final_location == "nvme":
            return Format.NVME
        return Format.MICS if hasattr(self.param, "comm") else Format.PLAIN

    @property
    def is_plain(self) -> bool:
        return self.format is Format.PLAIN

    @property
    def is_persistent(self) -> bool:
        """Whether it is so small that an engine keeps it whole between steps."""
        return self.param.ds_persist

    @property
    def quantization(self) -> str:
        """The scheme, if the values mean nothing without scales that a write would have to renew."""
        if self.format is Format.QUANTIZED:
            return "zero_quantized_nontrainable_weights"
        if not vars(self.param).keys().isdisjoint(("quant_state", "SCB", "weight_quantized")):
            return f"{type(self.param).__module__.partition('.')[0]} {type(self.param).__name__}"
        return ""

    @property
    def span(self) -> tuple[int, int]:
        """The part of the flattened weight that this rank owns."""
        size, numel = self.shard_numel, self.numel
        start = min(size * self.group.rank(), numel)
        return start, min(start + size, numel)

    @property
    def padded_shard(self) -> Tensor:
        return _DATA.__get__(self.param.ds_tensor)

    @property
    def factor(self) -> float:
        """The ratio of the true values to those in the shards."""
        return 1.0

    def true_values(self, stored: Tensor) -> Tensor:
        """For values from the shards."""
        return stored.to(self.dtype)

    @property
    def shard(self) -> Tensor:
        """Without the padding, as a view."""
        start, stop = self.span
        return self.padded_shard[: stop - start]
