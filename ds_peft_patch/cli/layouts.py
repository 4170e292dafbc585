"""Which tensors a saved model or adapter should hold, from a copy on the meta device.

Only the libraries' own classes are built, and every setting that could name code or a download is dropped.
"""

from __future__ import annotations

import importlib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ds_peft_patch.cli.weight_files import read_json

_RISKY = re.compile(r"implementation|auto_map|kernel(s|_config)|megatron|pretrained_backbone|^backbone$|fusion_config")
_PLAIN_STARTS = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM", "tokenizer_kwargs": None}
_HEADS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


class Layout(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    optional: set[str]

    def overlap(self, names: Mapping[str, object]) -> int:
        return len(self.shapes.keys() & names.keys())


def of_model(folder: Path) -> list[Layout]:
    """One layout for each way in which the library names this model's tensors."""
    model = _build(folder)
    state = model.state_dict(keep_vars=True)
    ignored = [*(getattr(model, f"_keys_to_ignore_on_{when}", None) or () for when in ("save", "load_missing"))]
    states = [state]
    if revert := getattr(importlib.import_module("transformers.modeling_utils"), "revert_weight_conversion", None):
        states += [revert(model, dict(state))] if hasattr(model, "base_model_prefix") else []
    if prefix := getattr(model, "base_model_prefix", ""):
        states.append({name.removeprefix(f"{prefix}."): tensor for name, tensor in state.items()})
    layouts = []
    for named in states:
        first = {id(tensor): name for name, tensor in reversed(named.items())}
        tied = {name for name, tensor in named.items() if first[id(tensor)] != name}
        excused = {name for name in named if any(re.search(pattern, name) for group in ignored for pattern in group)}
        layouts.append(Layout({name: tuple(tensor.shape) for name, tensor in named.items()}, tied | excused))
    return layouts


def of_adapter(config: dict[str, Any], base: Path) -> list[Layout]:
    import peft

    settings: dict[str, Any] = _tame(config) | {"base_model_name_or_path": None, "inference_mode": True}
    if settings["peft_type"] == "XLORA":
        raise ValueError("this tuner loads further files")
    # The other ways to start compute on the weights, or load a tokenizer.
    settings |= {key: value for key, value in _PLAIN_STARTS.items() if key in settings}
    layouts, failures = [], []
    # The adapter may be for another head than the base was saved with, or for none.
    for auto in dict.fromkeys([_HEADS.get(settings.get("task_type") or ""), None, ""]):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = _build(base, auto, unquantized=True)
                adapted = peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**settings))
                state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        except Exception as error:  # This class does not have that task.
            failures.append(error)
            continue
        of_base = adapted.state_dict().keys() - state.keys()  # PEFT loads these too, as it does resized embeddings.
        # A head's size is not recorded with the adapter, and neither is a resized vocabulary.
        sized_freely = {name for name in state if re.search(r"\..*(embed|wte|lm_head|score|classifier)", name)}
        layouts.append(Layout({n: () if n in sized_freely else tuple(t.shape) for n, t in state.items()}, of_base))
    if not layouts:
        raise failures[0]
    return layouts


def _tame(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: _tame(v) if isinstance(v, dict) else v for k, v in settings.items() if not _RISKY.search(k)}


def _build(folder: Path, auto: str | None = None, *, unquantized: bool = False) -> torch.nn.Module:
    """`auto` picks transformers' `AutoModel<auto>` instead of the class that was saved."""
    config = _tame(read_json(folder / "config.json"))
    if config.pop("quantization_config", None) and not unquantized:
        raise ValueError("the model is quantized")
    library = importlib.import_module("diffusers" if "_class_name" in config else "transformers")
    cls = getattr(library, config.get("_class_name") or config["architectures"][0])
    if torch.nn.Module not in getattr(cls, "__mro__", ()):
        raise ValueError(f"{cls} is not a model")
    with torch.device("meta"):
        if "_class_name" in config:
            return cls.from_config(config)
        config = cls.config_class.from_dict(config)
        return cls(config) if auto is None else getattr(library, f"AutoModel{auto}").from_config(config)
