"""The loads that a true weight does not get right by itself."""

from __future__ import annotations

import torch
from torch import nn

from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import transfer, write
from ds_peft_patch.weights.alias import Intercepted
from ds_peft_patch.weights.finding import sharded, sharded_in
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T


def load(call: Call[None], module: nn.Module, state: StateDict, prefix: str, assigns: bool) -> None:
    """With `assign=True` torch replaces each parameter, which would leave it whole and unknown to the engine."""
    slots = {name: weight for name, param in module._parameters.items() if (weight := sharded(param))}
    if not slots or runtime.thread.sees_placeholders:
        return call()
    released = [name for name in slots if prefix + name in state and isinstance(slots[name].param, Intercepted)]
    if released and not runtime.thread.deferred:  # torch would bury the error in a list, with one for each weight.
        write.agree([slots[name] for name in released], f"loading {prefix + released[0]}")
    if not assigns:
        return call()
    try:
        call()
        loaded = {name: module._parameters.get(name) for name in slots}
    finally:
        module._parameters.update({name: weight.param for name, weight in slots.items()})
    with torch.no_grad():
        for name, weight in slots.items():
            if loaded[name] is not weight.param:
                weight.param.copy_(loaded[name])
    return None


def from_first_rank(call: Call[T], model: nn.Module, what: str) -> T:
    """For a call that loads ordinary parameters, and finds fault with them, on the first rank only."""
    if not (weights := sharded_in(model)):
        return call()
    with transfer.channel_of(weights[0]).join(what, weights[0].id):
        result = call()
    spread_ordinary(model, what)
    return result


def spread_ordinary(model: nn.Module, what: str) -> None:
    """Give all ranks the first one's values of those parameters of a partitioned model that are not partitioned."""
    ordinary = [param for param in model.parameters() if not sharded(param) and not param.is_meta]
    if ordinary and (weights := sharded_in(model)):
        channel = transfer.channel_of(weights[0])
        with write.writing(weights[:1], what), channel.watched(what):
            transfer.broadcast(ordinary, 0, weights[0])
