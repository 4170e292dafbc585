"""Merging into bitsandbytes' 4-bit weights. The packed values are partitioned, and every rank has all the scales."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from ds_peft_patch.weights import Weight


def is_one(weight: Weight) -> bool:
    return weight.quantization == "bitsandbytes Params4bit"


@contextmanager
def keeping_scales(weights: Sequence[Weight]) -> Iterator[None]:
    """If the block raises, the shards are as they were, and so must the scales be."""
    before = [weight.param.quant_state for weight in weights]
    try:
        yield
    except BaseException:
        for weight, scales in zip(weights, before, strict=True):
            weight.param.quant_state = scales
        raise


@contextmanager
def standing_in(layer: nn.Module, weights: Sequence[Weight]) -> Iterator[None]:
    """PEFT builds the new weight from all attributes of the old one, which must not include DeepSpeed's."""
    slots = [(part, weight) for part in layer.modules() for weight in weights if _holds(part, weight)]
    for part, weight in slots:
        plain = part._parameters["weight"] = Tensor._make_subclass(weight.kind, weight.data, False)
        fields = inspect.signature(weight.kind.__new__).parameters
        vars(plain).update({name: value for name, value in vars(weight.param).items() if name in fields})
    try:
        yield
    except BaseException:
        for part, weight in slots:
            part._parameters["weight"] = weight.param
        raise
    for part, weight in slots:
        weight.param.quant_state = part._parameters["weight"].quant_state


def _holds(part: nn.Module, weight: Weight) -> bool:
    return part._parameters.get("weight") is weight.param
