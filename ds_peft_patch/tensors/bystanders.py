"""State dicts that a thread takes and saves while another trains. They hold one step, or are refused."""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch import nn

from ds_peft_patch.ranks.stacks import is_bystander
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather
from ds_peft_patch.weights.alias import Alias, tensors_in, weight_behind
from ds_peft_patch.weights.finding import sharded
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T


def add_to_state_dict(call: Call[None], module: nn.Module, state: StateDict, prefix: str, keep_vars: bool) -> None:
    """A weight that the engine is using would give its gathered copy, which is about to go or to be outdated."""
    call()
    if keep_vars or not runtime.weights or runtime.thread.sees_placeholders or not is_bystander():
        return
    for name, param in module._parameters.items():
        if (weight := sharded(param)) and prefix + name in state and not weight.contexts:
            state[prefix + name] = Alias.of(weight)
            runtime.thread.unread.add(weight.id)
            runtime.thread.read_in = None


def of_one_step(saved: object) -> AbstractContextManager[None]:
    """Around the reads of the weights and aliases in `saved`."""
    tensors = tensors_in(saved) if runtime.weights and is_bystander() else []
    return gather.pinned([weight for weight in map(weight_behind, tensors) if weight], "saving weights")


def save(call: Call[T], saved: object) -> T:
    with of_one_step(saved):
        return call()
