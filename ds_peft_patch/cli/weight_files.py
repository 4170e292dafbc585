"""Reads saved tensors a piece at a time, without running code from the files."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ds_peft_patch.cli.report import Finding, InputError, one_line

_STEMS = ("adapter_model", "model", "pytorch_model", "diffusion_pytorch_model")
_PIECE = 1 << 23  # elements


@dataclass
class Weights:
    folder: Path
    files: dict[str, Path] = field(default_factory=dict)  # by tensor
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    damage: list[Finding] = field(default_factory=list)

    def pieces(self, name: str) -> Iterator[Tensor]:
        """The file is mapped anew for each piece, so that the pages already read do not stay in memory."""
        path, shape = self.files[name], self.shapes[name]
        rows = max(1, _PIECE // max(1, math.prod(shape[1:])))
        for start in range(0, shape[0] if shape else 1, rows):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield file.get_slice(name)[start : min(start + rows, shape[0])] if shape else file.get_tensor(name)
            else:
                tensor = _unpickle(path)[name]
                yield tensor[start : start + rows] if shape else tensor


def open_weights(path: Path) -> Weights:
    """`path` is a weights file, an index, or a folder with either under its usual name."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    entry = _entry_in(path) if path.is_dir() else path
    weights = Weights(entry.parent)
    if entry.suffix not in (".safetensors", ".bin", ".pt", ".pth") and ".index." not in entry.name:
        raise InputError(f"{path} is not a weights file or a folder")
    listed = read_json(entry).get("weight_map") if ".index." in entry.name else {}
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise InputError(f"{entry} has no weight_map")
    for file in [entry.parent / name for name in sorted(set(listed.values()))] if ".index." in entry.name else [entry]:
        try:
            shapes = _shapes_in(file)
        except FileNotFoundError:
            weights.damage.append(Finding("error", file.name, "the index lists this file, but it is missing"))
        except (SafetensorError, ValueError) as error:
            weights.damage.append(Finding("error", file.name, f"cut off or damaged ({one_line(error)})"))
        else:
            weights.shapes |= shapes
            weights.files |= dict.fromkeys(shapes, file)
            lost = [name for name, home in listed.items() if entry.parent / home == file and name not in shapes]
            weights.damage += [Finding("error", name, f"missing from {file.name}") for name in lost]
    return weights


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object")
    return content


def _entry_in(folder: Path) -> Path:
    for pattern in ("{}.safetensors", "{}.safetensors.index*.json", "{}.bin", "{}.bin.index*.json", "{}.*.safetensors"):
        for stem in _STEMS:
            if found := sorted(folder.glob(pattern.format(stem))):
                return found[0]
    if any(folder.glob("*-of-*")):
        raise InputError(f"{folder} has shards but no index: the save did not finish")
    hint = "; `recover` rebuilds an adapter from its ZeRO checkpoint" if (folder / "latest").is_file() else ""
    raise InputError(f"{folder} holds no adapter or model weights{hint}")


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(path).items()}
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: tuple(file.get_slice(name).get_shape()) for name in names}


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise
    except Exception as error:  # torch's message goes on to suggest loading it unsafely.
        raise ValueError(f"not a torch file of tensors alone: {type(error).__name__}") from None
    if not isinstance(content, dict):
        raise ValueError("not a state dict")
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
