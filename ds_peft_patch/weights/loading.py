"""`load_state_dict` into partitioned weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather, transfer, write
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.weights.param import ShardedParam, sharded, sharded_in, source_of
from ds_peft_patch.wrapping import Call, T, replaced


def resume(call: Call[T]) -> T:
    """DeepSpeed's checkpoints hold placeholders on purpose, and it restores the shards by other means."""
    with replaced(runtime.thread, "resuming", True):
        return call()


def load(call: Call[None], module: nn.Module, state: StateDict, prefix: str) -> None:
    """Let torch load into blanks of the true shapes, so that its checks, hooks and errors are the usual ones."""
    slots = {
        name: weight
        for name, param in module._parameters.items()
        if (weight := sharded(param))
        and (prefix + name in state or module._load_state_dict_pre_hooks)
        and not weight.stored_by_context
    }
    if not slots or runtime.thread.resuming:
        return call()
    what = f"loading {prefix + next(iter(slots))}"
    for name in list(slots):  # An entry of a partitioned model's state_dict() stands for that model's weight.
        if source := source_of(state.get(prefix + name)):
            if source is slots[name] and not source.is_gathered:
                del slots[name]
            else:
                state = {**state, prefix + name: gather.read([source], what)[0]}
    blanks = {name: _blank(weight) for name, weight in slots.items()}
    module._parameters.update(blanks)
    try:
        call(state_dict=state)
        results = {name: module._parameters.get(name) for name in slots}
    finally:
        module._parameters.update({name: weight.param for name, weight in slots.items()})
    if loaded := {slots[name]: value for name, value in results.items() if value is not blanks[name] or value._version}:
        _store(loaded, what)
    return None


def from_first_rank(call: Call[T], model: nn.Module, what: str) -> T:
    """For a call that loads ordinary parameters, and finds fault with them, on the first rank only."""
    if not (weights := sharded_in(model)):
        return call()
    channel = transfer.channel_of(weights[0])
    with channel.join(what, weights[0].id):
        result = call()
    with write.writing(weights[:1], what), channel.watched(what):
        ordinary = [param for param in model.parameters() if not sharded(param) and not param.is_meta]
        transfer.broadcast(ordinary, 0, channel)
    return result


def _blank(weight: ShardedParam) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(weight.data.new_empty(weight.shape, device="cpu"), weight.param.requires_grad)


def _store(loaded: dict[ShardedParam, Tensor], what: str) -> None:
    write.refuse_quantized(loaded, what)
    with write.writing(list(loaded), what) as agreed:
        for weight, value in loaded.items():
            if not agreed:
                weight.data.copy_(value.detach())
                continue
            # Slices of different tensors would make a weight that no rank has loaded. The first rank's wins.
            channel = transfer.channel_of(weight)
            if len(set(channel.write(what, "load", [weight.id], amount=write.fingerprint(value)).amounts)) > 1:
                value = value.detach().to(weight.dtype, copy=True)
                transfer.broadcast([value], 0, channel)
            weight.store(value)
