"""Telling what a file of settings is, by its keys."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any

_OF_DEEPSPEED = re.compile(
    r"zero_(?!stage$)\w+|stage3_\w+|offload_(param|optimizer)|train_micro_batch_size_per_gpu|steps_per_print"
    r"|wall_clock_breakdown"
)
_SECTIONS = ("bf16", "bfloat16", "fp16", "optimizer", "scheduler", "tensor_parallel", "compile", "flops_profiler")
_SHARED = {"train_batch_size", "gradient_accumulation_steps", "gradient_clipping"}  # Scripts use these names too.
_OF_RECIPES = re.compile(
    r"model|model_name_or_path|base_model|output_dir|datasets?|dataset_name|learning_rate|(finetuning|train|tuner)_type"
    r"|num_train_epochs|per_device_train_batch_size"
)
_OTHERS = {
    "peft_type": "an adapter's",
    "model_type": "a model's",
    "architectures": "a model's",
    "_class_name": "a model's",
}


class Kind(Enum):
    ACCELERATE = auto()
    DEEPSPEED = auto()
    RECIPE = auto()  # a program's training arguments
    UNKNOWN = auto()


def of(content: dict[Any, Any]) -> Kind:
    keys = set(map(str, content))
    if keys & {"distributed_type", "deepspeed_config", "compute_environment"}:
        return Kind.ACCELERATE
    if "deepspeed" in keys and "zero_optimization" not in keys:
        return Kind.RECIPE
    if "zero_optimization" in keys:
        return Kind.DEEPSPEED
    if any(_OF_RECIPES.fullmatch(str(key)) and not isinstance(value, dict) for key, value in content.items()):
        return Kind.RECIPE
    sections = [content[key] for key in _SECTIONS if isinstance(content.get(key), dict)]
    has_section = any(section.keys() & {"enabled", "params", "autotp_size", "deepcompile"} for section in sections)
    is_deepspeeds = has_section or any(map(_OF_DEEPSPEED.fullmatch, keys)) or keys <= _SHARED | {"stage", *_SECTIONS}
    return Kind.DEEPSPEED if is_deepspeeds and not isinstance(content.get("stage"), str) else Kind.UNKNOWN


def refusal(content: dict[Any, Any]) -> str:
    """For a file of no known kind."""
    owner = next((owner for key, owner in _OTHERS.items() if key in content), "")
    return (f"it is {owner} config. " if owner else "its kind is not recognized. ") + (
        "Give a DeepSpeed config, an accelerate config, or training arguments with a top-level `deepspeed:`"
    )
