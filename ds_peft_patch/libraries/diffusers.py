"""Saving and loading in diffusers, which knows nothing of ZeRO-3."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import torch

from ds_peft_patch.saving.save import Save
from ds_peft_patch.weights import construction, convert
from ds_peft_patch.weights.finding import first_sharded
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from diffusers import ModelMixin


def save(call: Call[None], model: ModelMixin, folder: str, is_main_process: bool, part_size: int | str) -> None:
    if not first_sharded(model):
        return call()

    def write(path: str, state: StateDict | None) -> None:
        with replaced(model, "state_dict", lambda: state):
            call(save_directory=path)

    state, uploads = model.state_dict(keep_vars=True), call.get("push_to_hub")
    return Save(folder, write, state, part_size=part_size, willing=is_main_process, uploads=uploads).run()


def with_deepspeed_imported(call: Call[T]) -> T:
    with replaced(sys.modules["diffusers.training_utils"], "deepspeed", sys.modules.get("deepspeed")):
        return call()


def load(call: Call[T], cls: type[ModelMixin]) -> T:
    """Built for real instead of on the meta device, each rank still holds only its shards."""
    if not construction.active_init() or call.get("quantization_config"):
        return call()
    with replaced(cls, "_keep_in_fp32_modules", None):  # Demands the meta device; zero.Init sets the dtype anyway.
        result = call(low_cpu_mem_usage=False)
    if isinstance(dtype := call.get("dtype") or call.get("torch_dtype"), torch.dtype):
        convert.cast_parameters(result[0] if isinstance(result, tuple) else result, dtype)
    return result
