"""`check`: whether a saved adapter or model is sound."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ds_peft_patch.cli import layouts
from ds_peft_patch.cli.report import Finding, InputError, has_errors, libraries_silenced, one_line
from ds_peft_patch.cli.weight_files import Weights, open_weights, read_json

# Tensors that start as a constant, so that a new adapter changes nothing.
_STARTS_AT = {
    0: re.compile(r"lora_B|lora_embedding_A|vera_lambda_b|hada_w2_b|lokr_w1$|oft_[rR]|(bone|miss)_block|adaption_gate"),
    1: re.compile(r"ia3_l"),
}
_ADALORA_STARTS_AT = {0: re.compile(r"lora_E")}
_PARTNERS = {
    "lora_A": "lora_B",
    "lora_B": "lora_A",
    "lora_embedding_A": "lora_embedding_B",
    "lora_embedding_B": "lora_embedding_A",
}
_FACTOR = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB])(\.weight|)")


def run(path: Path, base: str | None, as_json: bool) -> int:
    weights = open_weights(path)
    with libraries_silenced():
        findings = examine(weights, _locate(base, "*.safetensors") if base else None)
    sound = not has_errors(findings)
    if as_json:
        report = {
            "sound": sound,
            "tensors": len(weights.shapes),
            "findings": [finding._asdict() for finding in findings],
        }
        print(json.dumps(report, indent=2))
    else:
        print(*findings, f"{path}: {'sound' if sound else 'NOT sound'} ({len(weights.shapes)} tensors)", sep="\n")
    return int(not sound)


def examine(weights: Weights, base: Path | None) -> list[Finding]:
    findings = list(weights.damage)
    if not weights.shapes:
        return findings or [Finding("error", str(weights.folder), "the weights file holds no tensors")]
    empty = [name for name, shape in weights.shapes.items() if not all(shape)]
    findings += [Finding("error", name, "empty: a ZeRO-3 placeholder was saved") for name in empty]
    config_file = weights.folder / "adapter_config.json"
    is_adapter = next(iter(weights.files.values())).name.startswith("adapter_") or any(
        map(_FACTOR.fullmatch, weights.shapes)
    )
    config = read_json(config_file) if is_adapter and config_file.is_file() else {}
    if is_adapter:
        if not config_file.is_file():
            findings.append(Finding("error", config_file.name, "missing, so PEFT cannot load this adapter"))
        findings += _factors(weights, config, empty)
        base = base or _locate_quietly(config.get("base_model_name_or_path"))
    if not weights.damage:
        findings += _against_layout(weights, config if is_adapter else None, base, {f.subject for f in findings})
    findings += _values(weights, config if is_adapter else None)
    if base and not is_adapter:
        findings += _against_base(weights, open_weights(base))
    return findings


def _locate(model: str, *patterns: str, offline: bool = False) -> Path:
    if Path(model).exists():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", *patterns], local_files_only=offline))
    except Exception as error:
        raise InputError(f"{model} is no folder, and no model on the hub ({type(error).__name__})") from None


def _locate_quietly(model: object) -> Path | None:
    try:
        return _locate(model, offline=True) if model and isinstance(model, str) else None
    except InputError:
        return None


def _factors(weights: Weights, config: dict[str, Any], empty: list[str]) -> Iterator[Finding]:
    for name, shape in weights.shapes.items():
        if not (match := _FACTOR.fullmatch(name)) or name in empty:
            continue
        partner = f"{match[1]}.{_PARTNERS[match[2]]}{match[3]}"
        if partner not in weights.shapes:
            yield Finding("error", partner, "missing" if not weights.damage else "missing, or in a damaged file")
        elif len(shape) < 2:
            yield Finding("error", name, f"shape {shape}: a flat shard was saved")
        elif match[2].endswith("A") and len(other := weights.shapes[partner]) > 1:
            # Ranks vary with patterns and pruning, experts are stacked, and convolutions may be grouped.
            fixed = config.get("peft_type") == "LORA" and not (
                config.get("rank_pattern") or config.get("target_parameters")
            )
            if len(shape) == 2 and shape[0] != other[1]:
                yield Finding("error", name, f"shape {shape} does not fit {partner}, shape {other}")
            elif fixed and shape[0] != config.get("r"):
                yield Finding("error", name, f"shape {shape}, but the config has r={config.get('r')}")


def _against_layout(
    weights: Weights, adapter: dict[str, Any] | None, base: Path | None, known: set[str]
) -> Iterator[Finding]:
    try:
        if adapter is not None and base is None:
            raise ValueError("the base model is not at hand; give --base")
        options = (
            layouts.of_model(weights.folder) if adapter is None or base is None else layouts.of_adapter(adapter, base)
        )
    except Exception as error:  # Any library, on any config.
        yield Finding("note", "layout", f"names and shapes were not compared with the architecture: {one_line(error)}")
        return
    layout = max(options, key=lambda option: option.overlap(weights.shapes))
    pruned = adapter is not None and adapter.get("peft_type") == "ADALORA"
    for name, want in layout.shapes.items():
        if name in known:
            continue
        if name not in weights.shapes:
            if name not in layout.optional:
                yield Finding("error", name, "missing")
        elif want and not pruned and weights.shapes[name] != want:
            yield Finding("error", name, f"shape {weights.shapes[name]}, expected {want}")


def _values(weights: Weights, adapter: dict[str, Any] | None) -> Iterator[Finding]:
    starts = {} if adapter is None else _ADALORA_STARTS_AT if adapter.get("peft_type") == "ADALORA" else _STARTS_AT
    unchanged: dict[str, bool] = {}
    for name, shape in tqdm(weights.shapes.items(), "reading", unit="tensor", leave=False, disable=None):
        start = next((value for value, pattern in starts.items() if pattern.search(name)), None)
        broken = 0
        for piece in weights.pieces(name) if all(shape) else ():
            if piece.is_floating_point():
                broken += int((~(piece.float() if piece.element_size() == 1 else piece).isfinite()).sum())
            if start is not None:
                unchanged[name] = unchanged.get(name, True) and bool((piece == start).all())
        if broken:
            yield Finding("error", name, f"{broken} of {math.prod(shape)} values are NaN or infinite")
    names = [name for name, untouched in unchanged.items() if untouched]
    if names and len(names) == len(unchanged):
        yield Finding("error", names[0], f"never trained: all {len(names)} such tensors still have their initial value")
    elif names:
        yield Finding(
            "warning", names[0], f"{len(names)} of {len(unchanged)} such tensors still have their initial value"
        )


def _against_base(weights: Weights, base: Weights) -> Iterator[Finding]:
    if base.damage:
        raise InputError(f"the base model is damaged: {base.damage[0].subject}: {base.damage[0].problem}")
    shared = [name for name, shape in weights.shapes.items() if base.shapes.get(name) == shape and all(shape)]
    if not shared:
        yield Finding(
            "error", "--base", "no tensor has the same name and shape in both, so it is not this model's base"
        )
        return
    for name in shared:
        for ours, theirs in zip(weights.pieces(name), base.pieces(name), strict=True):
            narrower = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)  # A cast is no training.
            if not torch.equal(ours.to(narrower), theirs.to(narrower)):
                return
    yield Finding("error", "--base", f"all {len(shared)} tensors equal the base model's: nothing was merged")
