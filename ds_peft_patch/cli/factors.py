"""LoRA's two matrices, under the names that PEFT, diffusers and kohya give them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_peft_patch.cli.report import Finding
from ds_peft_patch.cli.weight_files import Weights, open_weights

_FACTOR = re.compile(r"(.*?)[._](lora_(?:embedding_)?[AB]|lora(?:_linear_layer)?[._](?:down|up))(\.weight|)")
_OTHER = {"A": "B", "B": "A", "down": "up", "up": "down"}
_KOHYA_PREFIX = re.compile(r"^lora_(unet|transformer|te\d?)_")


def are_in(weights: Weights) -> bool:
    return any(map(_FACTOR.fullmatch, weights.shapes))


def against_each_other(weights: Weights, config: dict[str, Any], empty: list[str]) -> Iterator[Finding]:
    # Ranks vary with patterns and pruning, experts are stacked, and convolutions may be grouped.
    fixed = config.get("peft_type") == "LORA" and not (config.get("rank_pattern") or config.get("target_parameters"))
    for name, _, partner, is_first in _pairs(weights):
        if name in empty:
            continue
        shape = weights.shapes[name]
        if partner not in weights.shapes:
            yield Finding("error", partner, "missing" if not weights.damage else "missing, or in a damaged file")
        elif len(shape) < 2:
            yield Finding("error", name, f"shape {shape}: a flat shard was saved")
        elif is_first and len(other := weights.shapes[partner]) > 1:
            if len(shape) == 2 and shape[0] != other[1]:
                yield Finding("error", name, f"shape {shape} does not fit {partner}, shape {other}")
            elif fixed and shape[0] != config.get("r"):
                yield Finding("error", name, f"shape {shape}, but the config has r={config.get('r')!r}")


def against_base(weights: Weights, base: Path) -> Iterator[Finding]:
    """For a file without a config, which says nothing of the layers that it should have. Each that it has must fit."""
    parts = (
        [path.parent for path in sorted(base.glob("*/config.json"))] if (base / "model_index.json").exists() else [base]
    )
    layers: dict[str, set[tuple[int, ...]]] = {}
    for part in parts:
        for name, shape in open_weights(part).shapes.items():
            layers.setdefault(name.removesuffix(".weight").replace(".", "_"), set()).add(shape[:2])
    for name, layer, partner, is_first in _pairs(weights):
        down, up = weights.shapes[name], weights.shapes.get(partner, ())
        if not is_first or min(len(down), len(up)) < 2:
            continue
        names = [_KOHYA_PREFIX.sub("", layer), layer.partition(".")[2]]  # Without the pipeline's name for the part.
        if not (shapes := {shape for each in names for shape in layers.get(each.replace(".", "_"), ())}):
            raise LookupError(f"the base has no layer called {layer}")
        if (up[0], down[1]) not in shapes:
            yield Finding("error", name, f"it is for a layer of shape {(up[0], down[1])}, not {min(shapes)}")


def _pairs(weights: Weights) -> Iterator[tuple[str, str, str, bool]]:
    """Each factor's name, its layer's, its partner's, and whether it is the one that comes first."""
    for name in weights.shapes:
        if match := _FACTOR.fullmatch(name):
            side = next(side for side in _OTHER if match[2].endswith(side))
            yield name, match[1], name[: match.end(2) - len(side)] + _OTHER[side] + match[3], side in ("A", "down")
