"""Saving a whole model a part at a time.

The library's own `save_pretrained` writes each part, so key conversions, tied weights and configs are its own. Only
the numbering of the files and the index are made here.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from huggingface_hub.serialization._base import parse_size_to_int
from safetensors import safe_open
from torch import Tensor

from ds_peft_patch import activity
from ds_peft_patch.weights import gather, transfer, weight_of
from ds_peft_patch.weights.gather import StateDict

_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?(\.safetensors|\.bin)")


def write_model(
    state: Mapping[str, object], folder: str, max_shard_size: int | str, save: Callable[[str, StateDict], object]
) -> None:
    """`state` may hold partitioned parameters. `save(folder, state)` is the library's."""
    files: list[Path] = []
    limit = parse_size_to_int(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    parts, what = _parts(state, limit), "saving the model"
    for number, keys in enumerate(activity.progress(what, "file", parts) if len(parts) > 1 else parts):
        part, entries = Path(folder, f".part{number}"), {key: state[key] for key in keys}
        save(str(part), gather.whole_state(entries, what, "cpu", shows_progress=len(parts) == 1))
        for path in sorted(part.iterdir()):
            if _WEIGHTS.fullmatch(path.name):
                files.append(path)
            elif ".index." not in path.name and path.is_file():
                os.replace(path, Path(folder, path.name))
    _number(files, Path(folder), state)
    for part in Path(folder).glob(".part*"):
        shutil.rmtree(part)


def _size(value: object) -> int:
    if not isinstance(value, Tensor):
        return 0
    return weight.nbytes if (weight := weight_of(value)) else value.numel() * value.element_size()


def _parts(state: Mapping[str, object], limit: int) -> list[list[str]]:
    """Split between layers, as a conversion may fuse the tensors of one, and keep tied tensors together."""
    layers: dict[str, list[str]] = {}
    homes: dict[int, str] = {}
    for key, value in state.items():
        layer = re.match(r".*?\.\d+\.|.*\.|", key)
        layers.setdefault(homes.setdefault(id(value), layer[0] if layer else key), []).append(key)
    sized = ((keys, sum({id(state[key]): _size(state[key]) for key in keys}.values())) for keys in layers.values())
    return [list(itertools.chain(*batch)) for batch in transfer.batches(sized, limit)] or [[]]


def _number(files: list[Path], folder: Path, state: Mapping[str, object]) -> None:
    if not files:
        return
    match = _WEIGHTS.fullmatch(files[0].name)
    assert match
    stem, suffix = match.groups()
    if len(files) == 1:
        os.replace(files[0], folder / (stem + suffix))
        return
    weight_map: dict[str, str] = {}
    for number, path in enumerate(files, 1):
        name = f"{stem}-{number:05d}-of-{len(files):05d}{suffix}"
        weight_map |= dict.fromkeys(_keys(path), name)
        os.replace(path, folder / name)
    index = {
        "metadata": {"total_size": sum({id(v): _size(v) for v in state.values()}.values())},
        "weight_map": weight_map,
    }
    base, dot, variant = stem.partition(".")
    (folder / f"{base}{suffix}.index{dot}{variant}.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _keys(path: Path) -> list[str]:
    if path.suffix == ".bin":
        return list(torch.load(path, map_location="meta", weights_only=True))
    with safe_open(path, "pt") as file:
        return list(file.keys())
