"""Whether every batch runs the same modules of a model in the same order. In doubt, it does not."""

from __future__ import annotations

import re

from torch import nn

from ds_peft_patch.architectures.registry import Architecture, architecture_of

_STOCK = ("torch.nn.", "transformers.", "peft.", "bitsandbytes.", "liger_kernel.")
_BRANCHING_CLASS = re.compile(r"Moe|MoE|Expert|Vision|Visual|Audio|Image|Video|Speech|Conv[23]d|XLora")
_BRANCHING_SETTING = re.compile(r"expert|layerdrop|layer_drop|cross_attention|vision|audio")


def is_uniform(root: nn.Module) -> bool:
    model = root
    while type(model).__module__.startswith("peft."):
        model = next(model.children())
    entry = architecture_of(type(model))
    if not (entry.uniform if entry else _is_dense_text_model(model)):
        return False
    known = (*_STOCK, type(model).__module__.partition(".")[0])
    return all(type(module).__module__.startswith(known) and not _branches(module, entry) for module in root.modules())


def _is_dense_text_model(model: nn.Module) -> bool:
    if not type(model).__module__.startswith("transformers.models.") or not hasattr(model, "main_input_name"):
        return False
    config = model.config
    if model.main_input_name != "input_ids" or getattr(config, "sub_configs", None) or config.is_encoder_decoder:
        return False
    return not any(name[0] != "_" and _BRANCHING_SETTING.search(name) and value for name, value in vars(config).items())


def _branches(module: nn.Module, entry: Architecture | None) -> bool:
    dropout = vars(module).get("module_dropout")  # LoHa and LoKr skip whole adapters at random.
    if isinstance(dropout, dict) and any(dropout.values()):
        return True
    if "Tiled" in type(module).__name__:  # It runs once for each tile of the batch.
        return True
    architecture = architecture_of(type(module))
    if architecture:
        return not architecture.uniform
    return not entry and bool(_BRANCHING_CLASS.search(type(module).__name__))
