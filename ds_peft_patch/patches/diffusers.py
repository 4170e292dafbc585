"""Patches of diffusers, which knows nothing of ZeRO-3."""

from __future__ import annotations

from typing import Any

from ds_peft_patch import saving, zero
from ds_peft_patch.patches.common import Original, with_true_shapes
from ds_peft_patch.patching import bind, patch, replaced

_MODELING = "diffusers.models.modeling_utils"


@patch("diffusers_load", _MODELING, "ModelMixin.from_pretrained")
def load_inside_init(original: Original, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers builds on the meta device, where zero.Init crashes. Built for real, each rank holds only its shards."""
    if not zero.construction.active_init() or kwargs.get("quantization_config"):
        return original(cls, *args, **kwargs)
    with replaced(cls, "_keep_in_fp32_modules", None):  # Demands the meta device; zero.Init sets the dtype anyway.
        result = original(cls, *args, **{**kwargs, "low_cpu_mem_usage": False})
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    if hasattr(dtype, "is_floating_point"):
        zero.casts.cast_parameters(result[0] if isinstance(result, tuple) else result, dtype)
    return result


@patch("diffusers_load", _MODELING, "ModelMixin._load_pretrained_model", needs=("model",))
def compare_true_shapes(original: Original, cls: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with zero.shards.true_shapes(model):
        return original(cls, model, *args, **kwargs)


patch("num_parameters", _MODELING, "ModelMixin.num_parameters")(with_true_shapes)


@patch("model_save", _MODELING, "ModelMixin.save_pretrained", needs=("is_main_process", "max_shard_size"))
def save_whole_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    arguments = bind(original, (model, *args), kwargs)
    params, folder = zero.shards.partitioned_in(model), arguments["save_directory"]
    if not params or saving.staging.is_file(folder):
        return original(model, *args, **kwargs)
    state = model.state_dict(keep_vars=True)

    def save(folder: str, part: dict[str, Any]) -> None:
        with replaced(model, "state_dict", lambda: part):
            original(**{**arguments, "save_directory": folder})

    if arguments["push_to_hub"]:
        return save(folder, zero.reads.whole_state(state, "saving the model", "cpu"))
    return saving.staging.save_folder(
        params,
        folder,
        lambda staging: saving.streaming.write_model(state, staging, arguments["max_shard_size"], save),
        arguments["is_main_process"],
    )
