"""Reading the whole weights that transformers, PEFT or diffusers have saved, one tensor at a time."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ds_peft_patch.checkpoints import pickles
from ds_peft_patch.checkpoints.contents import Stored, bare, tensors_of
from ds_peft_patch.errors import CheckpointError

_MODEL = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors")


def of_model(folder: Path) -> dict[str, Stored]:
    return {bare(name): value for name, value in _read_first(folder, _MODEL).items()}


def of_adapters(folder: Path, model: nn.Module) -> dict[str, Stored]:
    """By the model's names. A tensor that has no place in the model keeps the file's."""
    values: dict[str, Stored] = {}
    for adapter in getattr(model, "peft_config", None) or ():
        # PEFT gives each adapter but the default a folder, and transformers saves the active one without.
        if not (saved := _read_first(folder / adapter, _ADAPTER)) and adapter in _at_top(model):
            saved = _read_first(folder, _ADAPTER)
        names = {saved_name(name, adapter): name for name in tensors_of(model)} if saved else {}
        values |= {names.get(saved_name(key, adapter), key): value for key, value in saved.items()}
    return values


def saved_name(name: str, adapter: str) -> str:
    """PEFT's name in a file for a parameter's name in the model."""
    name = re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", bare(name))
    name = re.sub(r"(lora_magnitude_vector)\.weight$", r"\1", name)
    return name if name.startswith("base_model.") else f"base_model.model.{name}"  # transformers' own add_adapter


def _at_top(model: nn.Module) -> list[str]:
    is_transformers = getattr(model, "_hf_peft_config_loaded", False) and callable(model.active_adapters)
    return model.active_adapters()[:1] if is_transformers else ["default"]


def _read_first(folder: Path, names: tuple[str, ...]) -> dict[str, Stored]:
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    return _read(path) if path else {}


def _read(path: Path) -> dict[str, Stored]:
    if path.suffix == ".bin":
        return {name: Stored.of(value) for name, value in pickles.load(path).items() if isinstance(value, Tensor)}
    try:
        if path.suffix == ".json":
            files = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return {name: value for file in files for name, value in _read(path.parent / file).items()}
        with safe_open(path, "pt") as file:
            shapes = {name: torch.Size(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing.") from None
    except (SafetensorError, ValueError, KeyError) as error:
        raise pickles.damaged(path, error) from error
    return {name: Stored(shape, 1, functools.partial(_tensor, path, name)) for name, shape in shapes.items()}


def _tensor(path: Path, name: str, _: int) -> Tensor:
    """The file is mapped anew each time, so that the pages already read do not stay in memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).reshape(-1)
