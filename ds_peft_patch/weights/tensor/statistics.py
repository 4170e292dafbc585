"""Norms, sums, means and extremes of a whole weight, for which each rank sends one number."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.weights import partials, transfer
from ds_peft_patch.weights.alias import Intercepted, is_own_leaf, source_of, tracks
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import gradients
from ds_peft_patch.weights.weight import Weight

_SIMPLE = {"sum": "sum", "mean": "sum", "max": "max", "amax": "max", "min": "min", "amin": "min"}
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm")


def attempt(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result, or NotImplemented if the operation needs the whole weight."""
    if not args or not (statistic := _statistic(name, args[1:], kwargs)):
        return NotImplemented
    tensors = args[0] if name == "_foreach_norm" else args[:1]
    weights = [weight for weight in map(_summable, tensors) if weight]
    if len(weights) < len(tensors):
        return NotImplemented
    results = []
    for weight in weights:
        what = f"taking the {name} of a weight"
        by_rank = gradients.norm_by_rank(weight, statistic, what) if isinstance(weight, Gradient) else None
        by_rank = by_rank or transfer.channel_of(weight).summarize(what, weight.id, statistic)
        value = partials.combined(weight, statistic, by_rank) / (weight.numel if name == "mean" else 1)
        value *= 1 if statistic == "norm 0.0" else weight.factor
        results.append(weight.data.new_tensor(value, dtype=kwargs.get("dtype") or weight.dtype))
    return tuple(results) if name == "_foreach_norm" else results[0]


def _statistic(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if not options.pop("dtype", torch.float32).is_floating_point:
        return ""
    if name not in _NORMS:
        return "" if args or options else _SIMPLE.get(name, "")
    orders = [*args, *(options.pop(key) for key in ("p", "ord") if key in options)]
    if options or len(orders) > 1 or (orders and name == "linalg_norm"):  # With an order, that is a matrix norm.
        return ""
    order = 2 if not orders or (name == "norm" and orders[0] == "fro") else orders[0]
    return f"norm {float(order)}" if type(order) in (int, float) else ""


def _summable(tensor: Tensor) -> Weight | None:
    weight = source_of(tensor) if isinstance(tensor, Intercepted) else None
    if not weight or (torch.is_grad_enabled() and (tracks(tensor) or is_own_leaf(tensor))):
        return None
    if weight.is_whole or weight in Weights.current.exposed or not weight.is_plain or not weight.numel:
        return None
    if isinstance(weight, Gradient):
        return weight if weight.factor > 0 else None
    return weight if weight.dtype.is_floating_point and weight.padded_shard.dtype == weight.dtype else None
