"""Reads saved tensors a piece at a time, without running code from the files."""

from __future__ import annotations

import argparse
import functools
import json
import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ds_peft_patch.cli.report import Finding, InputError, one_line

_STEMS = ("adapter_model", "model", "pytorch_model", "diffusion_pytorch_model", "pytorch_lora_weights")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NOT_WEIGHTS = re.compile(r"optim|sched|rng|random|scaler|callbacks|loops|training_args")
_LFS = b"version https://git-lfs"
_PIECE = 1 << 23  # elements


class _Unreadable(Exception):
    """For a cause other than damage. Its arguments are the problem and the fix."""


@dataclass
class Weights:
    folder: Path
    files: dict[str, Path] = field(default_factory=dict)  # by tensor
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # of the tensors that have another name in their file
    damage: list[Finding] = field(default_factory=list)

    def pieces(self, name: str) -> Iterator[Tensor]:
        """The file is mapped anew for each piece, so that the pages already read do not stay in memory."""
        path, shape, name = self.files[name], self.shapes[name], self.keys.get(name, name)
        rows = max(1, _PIECE // max(1, math.prod(shape[1:])))
        for start in range(0, shape[0] if shape else 1, rows):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield file.get_slice(name)[start : min(start + rows, shape[0])] if shape else file.get_tensor(name)
            else:
                tensor = _unpickle(path)[name].detach()
                tensor = tensor.dequantize() if tensor.is_quantized else tensor
                if tensor.layout != torch.strided:
                    yield tensor.to_sparse_coo().narrow_copy(0, start, min(rows, shape[0] - start)).to_dense()
                    continue
                yield tensor[start : start + rows] if shape else tensor


def open_weights(path: Path) -> Weights:
    """`path` is a weights file, an index, or a folder with either under its usual name."""
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link that leads nowhere, or in a loop")
    if not path.exists():
        hub = f". If that is a name on the hub, download it first: hf download {path} --local-dir FOLDER"
        raise InputError(f"{path} does not exist{hub if len(path.parts) == 2 and not path.parent.exists() else ''}")
    entry = _entry_in(path) if path.is_dir() else path
    weights = Weights(entry.parent)
    if entry.suffix not in _SUFFIXES and ".index." not in entry.name:
        raise InputError(f"{path} is not a weights file or a folder")
    listed = read_json(entry).get("weight_map") if ".index." in entry.name else {}
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise InputError(f"{entry} has no weight_map")
    for file in [entry.parent / name for name in sorted(set(listed.values()))] if ".index." in entry.name else [entry]:
        try:
            shapes = _shapes_in(file)
        except FileNotFoundError:
            weights.damage.append(Finding("error", file.name, "the index lists this file, but it is missing"))
        except _Unreadable as error:
            weights.damage.append(Finding("error", file.name, *error.args))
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
    except RecursionError:
        raise InputError(f"{path} cannot be parsed: it is nested too deeply") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object")
    return content


def checkpoints_in(folder: Path) -> list[Path]:
    """Trainer's, the oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if path.name.rpartition("-")[2].isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))


def _entry_in(folder: Path) -> Path:
    for pattern in ("{}.safetensors", "{}.safetensors.index*.json", "{}.bin", "{}.bin.index*.json", "{}.*.safetensors"):
        for stem in _STEMS:
            if found := sorted(folder.glob(pattern.format(stem))):
                return found[0]
    if any(folder.glob("*-of-*")):
        raise InputError(f"{folder} has shards but no index: the save did not finish")
    others = [
        path for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES and not _NOT_WEIGHTS.search(path.name)
    ]
    if len(others) == 1:
        return others[0]
    if others := others or checkpoints_in(folder):
        raise InputError(
            f"{folder} is not one save. Check one of these in it: {', '.join(p.name for p in others[::-1])}"
        )
    hint = "; `recover` rebuilds them from its ZeRO checkpoint" if (folder / "latest").is_file() else ""
    raise InputError(f"{folder} holds no adapter or model weights{hint}")


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    with path.open("rb") as start:
        if start.read(len(_LFS)) == _LFS:
            raise _Unreadable("it is a Git LFS pointer, not the weights", "Run `git lfs pull` in that repository.")
    if path.suffix != ".safetensors":
        tensors = _unpickle(path)
        if name := next((name for name, tensor in tensors.items() if tensor.is_meta), ""):
            raise _Unreadable(f"{name} was saved from the meta device, and has no values", "Load the weights first.")
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: tuple(file.get_slice(name).get_shape()) for name in names}


def _unpickle(path: Path) -> dict[str, Tensor]:
    return _load(path, mmap=True) if zipfile.is_zipfile(path) else _load_whole(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _load_whole(path: Path, _: int) -> dict[str, Tensor]:
    """torch's format from before 1.6 cannot be mapped."""
    return _load(path, mmap=False)


def _load(path: Path, *, mmap: bool) -> dict[str, Tensor]:
    torch.serialization.add_safe_globals([argparse.Namespace])  # Training scripts save their arguments.
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # torch's message goes on to suggest loading it unsafely.
        if needs := re.search(r"GLOBAL ([\w.]+)", str(error)):
            problem = f"it holds a {needs[1]}, and reading that could run code"
            raise _Unreadable(problem, "Save the state dict in a file of its own.") from None
        raise ValueError(f"not a torch file: {type(error).__name__}") from None
    if not isinstance(content, dict):
        raise ValueError("not a state dict")
    states = _state_dicts(content, "")
    return {(prefix if len(states) > 1 else "") + n: t for prefix, state in states.items() for n, t in state.items()}


def _state_dicts(content: dict[object, object], prefix: str) -> dict[str, dict[str, Tensor]]:
    """By prefix. A training checkpoint has them under keys such as "model", beside counters and optimizer states."""
    nested: dict[str, dict[str, Tensor]] = {}
    for key, value in content.items():
        if isinstance(value, dict) and not _NOT_WEIGHTS.search(str(key)) and prefix.count(".") < 8:
            nested |= _state_dicts(value, f"{prefix}{key}.")
    own = {str(name): tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
    return nested | ({prefix: own} if any(tensor.dim() for tensor in own.values()) or (own and not nested) else {})
