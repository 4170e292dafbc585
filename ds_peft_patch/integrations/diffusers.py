"""Saving and loading in diffusers, which knows nothing of ZeRO-3."""

from __future__ import annotations

import sys

import torch

from ds_peft_patch.patches import DIFFUSERS_EMA, DIFFUSERS_LOAD, MODEL_SAVE
from ds_peft_patch.saving.save import Save
from ds_peft_patch.upstream import (
    ModelMixin,
)
from ds_peft_patch.weights import construction, convert, first_weight
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T, replaced

_MODEL = "diffusers.models.modeling_utils:ModelMixin"


@MODEL_SAVE.wraps(f"{_MODEL}.save_pretrained")
def _save(call: Call[None], model: ModelMixin, /, save_directory: str, is_main_process: bool) -> None:
    if not first_weight(model):
        return call()

    def write(path: str, state: StateDict | None) -> None:
        with replaced(model, "state_dict", lambda: state):
            call(save_directory=path)

    state, size, uploads = model.state_dict(keep_vars=True), call.get("max_shard_size"), call.get("push_to_hub")
    return Save(save_directory, write, state, part_size=size, willing=is_main_process, uploads=uploads).run()


@DIFFUSERS_EMA.wraps("diffusers.training_utils:EMAModel.step")
def _step_average(call: Call[T]) -> T:
    """EMAModel uses `deepspeed`, which it has imported only if a ZeRO-3 config was live before diffusers came."""
    with replaced(sys.modules["diffusers.training_utils"], "deepspeed", sys.modules.get("deepspeed")):
        return call()


@DIFFUSERS_LOAD.wraps(f"{_MODEL}.from_pretrained")
def _load(call: Call[T], cls: type[ModelMixin], /) -> T:
    """diffusers builds on the meta device, where zero.Init crashes. Built for real, a rank still holds only shards."""
    if not construction.active_init() or call.get("quantization_config"):
        return call()
    with replaced(cls, "_keep_in_fp32_modules", None):  # Demands the meta device; zero.Init sets the dtype anyway.
        result = call(low_cpu_mem_usage=False)
    if isinstance(dtype := call.get("dtype") or call.get("torch_dtype"), torch.dtype):
        convert.cast_parameters(result[0] if isinstance(result, tuple) else result, dtype)
    return result
