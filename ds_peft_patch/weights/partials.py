"""One number for each shard, from which the weight's follows: "sum", "max", "min", "norm P" and "checksum"."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ds_peft_patch.weights.weight import Weight

_CHUNK = 1 << 16


def of_shard(shard: Tensor, statistic: str) -> float:
    if statistic == "checksum":
        return float(fingerprint(shard) % 2**52) if len(shard) else 0.0
    return _compute(shard, statistic, torch.promote_types(shard.dtype, torch.float32)) if len(shard) else 0.0


def combined(weight: Weight, statistic: str, by_rank: list[float]) -> float:
    owners = -(-weight.numel // weight.shard_numel)  # The shards of the other ranks are all padding.
    partials = torch.asarray(by_rank[:owners], dtype=torch.float64, device="cpu")
    return _compute(partials, "sum" if statistic == "norm 0.0" else statistic, torch.float64)


def _compute(values: Tensor, statistic: str, dtype: torch.dtype) -> float:
    name, _, order = statistic.partition(" ")
    if name == "norm":
        return float(torch.linalg.vector_norm(values, float(order), dtype=dtype))
    return float(values.sum(dtype=dtype) if name == "sum" else getattr(values, name)())


def fingerprint(tensor: Tensor) -> int:
    """A position-sensitive checksum of the bits, computed on the tensor's device."""
    words = tensor.detach().reshape(-1).contiguous()
    words = words.view({1: torch.uint8, 2: torch.int16}.get(words.element_size(), torch.int32))
    factors = _odd_factors(words.device)
    sums = [(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return hash(tuple(torch.stack(sums).tolist()))


@functools.cache
def _odd_factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_CHUNK,), generator=generator, device="cpu") | 1).to(device)
