"""Statistics of a weight that follow from one number for each shard: "sum", "max", "min" and "norm P"."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_peft_patch.weights.weight import Weight


def of_shard(shard: Tensor, statistic: str) -> float:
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
