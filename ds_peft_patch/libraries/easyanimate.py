"""Saving the LoRA network of the original EasyAnimate repository."""

from __future__ import annotations

from torch import nn

from ds_peft_patch.saving.save import Save
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.weights.param import first_sharded
from ds_peft_patch.wrapping import Call, replaced


def save(call: Call[None], network: nn.Module, file: str) -> None:
    if not first_sharded(network):
        return call()

    def write(path: str, state: StateDict | None) -> None:
        with replaced(network, "state_dict", lambda: state):
            call(file=path)

    return Save(file, write, network.state_dict(keep_vars=True), is_file=True).run()
