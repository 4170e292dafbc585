"""Patches of diffusers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_peft_patch import libraries
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from diffusers import ModelMixin

_MODEL = "diffusers.models.modeling_utils:ModelMixin"


@names.DIFFUSERS_LOAD.wraps(f"{_MODEL}.from_pretrained")
def load_inside_init(call: Call[T], cls: type[ModelMixin], /) -> T:
    """diffusers builds on the meta device, where zero.Init crashes."""
    return libraries.diffusers.load(call, cls)


@names.TRUE_WEIGHTS.wraps("diffusers.training_utils:EMAModel.step")
def step_moving_average(call: Call[None]) -> None:
    """It uses `deepspeed`, which it has imported only if a ZeRO-3 config was live before diffusers was imported."""
    libraries.diffusers.with_deepspeed_imported(call)


@names.MODEL_SAVE.wraps(f"{_MODEL}.save_pretrained")
def save_whole_model(
    call: Call[None], model: ModelMixin, /, save_directory: str, is_main_process: bool, max_shard_size: int | str
) -> None:
    """diffusers writes the placeholders."""
    libraries.diffusers.save(call, model, save_directory, is_main_process, max_shard_size)
