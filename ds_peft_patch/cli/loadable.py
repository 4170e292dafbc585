"""Whether the installed PEFT would load all of an adapter. It only warns of a tensor that it has no place for."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ds_peft_patch.cli.report import Finding, one_line
from ds_peft_patch.cli.weight_files import Weights

_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"^base_model\.model\.base_model\.model\.|(^|\.)(_orig_mod|_fsdp_wrapped_module)\.")
_NAMED = re.compile(
    r"\.(lora_[AB]\.[^.]+\.(weight|bias)|lora_embedding_[AB]\.[^.]+)$|\.(default|modules_to_save)(\.|$)"
)
_LORA_LAYER = re.compile(r"base_model\.model\.(.+)\.lora_(?:embedding_)?A(?:\.weight)?")


def name_as_peft_does(weights: Weights) -> None:
    """Newer releases of PEFT also load an adapter whose names have "default" in them."""
    named = {name: re.sub(r"\.default(?=\.|$)", "", name) for name in weights.shapes if "modules_to_save" not in name}
    named = {old: new for old, new in named.items() if new not in weights.shapes}
    for old, new in named.items() if named and _takes_names() else ():
        weights.shapes[new], weights.files[new], weights.keys[new] = (
            weights.shapes.pop(old),
            weights.files.pop(old),
            old,
        )


def _takes_names() -> bool:
    import peft

    model = peft.get_peft_model(nn.ModuleDict({"layer": nn.Linear(1, 1)}), peft.LoraConfig(target_modules=["layer"]))
    state = {name: value for name, value in model.state_dict().items() if "lora_" in name}
    return not peft.set_peft_model_state_dict(model, state).unexpected_keys


def examine(weights: Weights, config_file: Path) -> Iterator[Finding]:
    """What can be told without the base model."""
    import peft

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = peft.PeftConfig.from_pretrained(str(config_file.parent))
        if not config.peft_type:
            raise ValueError("it has no peft_type")
    except Exception as error:  # Each tuner's config has checks of its own.
        problem = f"PEFT {peft.__version__} cannot load it ({type(error).__name__}: {one_line(error)})"
        yield Finding(
            "error", config_file.name, problem, "Use the run's own file, with the PEFT release that wrote it."
        )
        return
    if config.is_prompt_learning:
        if "prompt_embeddings" not in weights.shapes:
            yield Finding("error", "prompt_embeddings", "missing")
        return
    for name in weights.shapes:
        if problem := _problem(name, config):
            yield Finding("error", name, f"PEFT would not load it, as {problem}")


def _problem(name: str, config: Any) -> str:
    from peft.tuners.tuners_utils import check_target_module_exists

    if wrapper := _WRAPPERS.search(name):
        return f"a wrapper has left {wrapper[0].strip('.')!r} in its name"
    if not name.startswith(_PREFIX if config.peft_type == "LORA" else "base_model."):
        start = name.partition("base_model.")[0] if "base_model." in name else name.partition(".")[0] + "."
        return f"its name begins with {start!r}, and not with {_PREFIX!r}"
    if _NAMED.search(name):
        return "its name has the adapter's in it. Save with get_peft_model_state_dict, and not with state_dict"
    layer = _LORA_LAYER.fullmatch(name) if config.peft_type == "LORA" else None
    # Without targets, PEFT picks them by the base model. Tied layers and experts get adapters beyond the targets.
    is_open = any(getattr(config, key, None) for key in ("target_parameters", "ensure_weight_tying"))
    if layer and not is_open and config.target_modules not in (None, "all-linear"):
        return "" if check_target_module_exists(config, layer[1]) else "the config does not target that layer"
    return ""
