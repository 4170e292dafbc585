"""Patches of the original EasyAnimate repository."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_peft_patch import libraries
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call

if TYPE_CHECKING:
    from torch import nn


@names.EASYANIMATE.wraps("easyanimate.utils.lora_utils:LoRANetwork.save_weights")
def save_whole_weights(call: Call[None], network: nn.Module, /, file: str) -> None:
    """Its own LoRA network saves its `state_dict()`, in which every matrix is empty."""
    libraries.easyanimate.save(call, network, file)
