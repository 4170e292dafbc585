"""Patches of diffusers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_peft_patch import libraries, weights
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from diffusers import ModelMixin

_MODEL = "diffusers.models.modeling_utils:ModelMixin"


@names.DIFFUSERS_LOAD.wraps(f"{_MODEL}.from_pretrained")
def load_inside_init(call: Call[T], cls: type[ModelMixin], /) -> T:
    """diffusers builds on the meta device, where zero.Init crashes."""
    return libraries.diffusers.load(call, cls)


@names.DIFFUSERS_LOAD.wraps(f"{_MODEL}._load_pretrained_model")
def compare_true_shapes(call: Call[T], model: ModelMixin) -> T:
    """Every tensor in the file would differ from its placeholder."""
    return weights.gather.with_true_shapes(call, model)


@names.NUM_PARAMETERS.wraps(f"{_MODEL}.num_parameters")
def count_whole_parameters(call: Call[int], model: ModelMixin, /) -> int:
    """It would count the placeholders."""
    return weights.gather.with_true_shapes(call, model)


@names.MODEL_SAVE.wraps(f"{_MODEL}.save_pretrained")
def save_whole_model(
    call: Call[None], model: ModelMixin, /, save_directory: str, is_main_process: bool, max_shard_size: int | str
) -> None:
    """diffusers writes the placeholders."""
    libraries.diffusers.save(call, model, save_directory, is_main_process, max_shard_size)
