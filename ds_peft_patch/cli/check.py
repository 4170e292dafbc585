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

from ds_peft_patch.cli import factors, layouts, loadable
from ds_peft_patch.cli.report import Finding, InputError, has_errors, libraries_silenced, one_line, summed_up
from ds_peft_patch.cli.weight_files import Weights, open_weights, read_json

# Tensors that start as a constant, so that a new adapter changes nothing.
_STARTS_AT = {
    0: re.compile(
        r"lora_B|lora\w*[._]up\b|lora_embedding_A|vera_lambda_b|hada_w2_b|lokr_w1$|oft_[rR]|(bone|miss)_block"
        r"|adaption_gate"
    ),
    1: re.compile(r"ia3_l"),
}
_ADALORA_STARTS_AT = {0: re.compile(r"lora_E")}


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
        print(
            *summed_up(findings),
            f"{path}: {'sound' if sound else 'NOT sound'} ({len(weights.shapes)} tensors)",
            sep="\n",
        )
    return int(not sound)


def examine(weights: Weights, base: Path | None) -> list[Finding]:
    findings = list(weights.damage)
    if not weights.shapes:
        return findings or [Finding("error", str(weights.folder), "the weights file holds no tensors")]
    if is_pefts := next(iter(weights.files.values())).name.startswith("adapter_"):
        loadable.name_as_peft_does(weights)
    empty = [name for name, shape in weights.shapes.items() if not all(shape)]
    findings += [Finding("error", name, "empty: a ZeRO-3 placeholder was saved") for name in empty]
    config_file = weights.folder / "adapter_config.json"
    is_adapter, asked, skipped = is_pefts or factors.are_in(weights), base is not None, ""
    is_pefts = is_pefts or (is_adapter and all(name.startswith("base_model.") for name in weights.shapes))
    config = read_json(config_file) if is_pefts and config_file.is_file() else {}
    if is_pefts and not config_file.is_file():
        findings.append(Finding("error", config_file.name, "missing, so PEFT cannot load this adapter"))
    elif is_pefts:
        findings += loadable.examine(weights, config_file)
    if is_adapter:
        findings += factors.against_each_other(weights, config, empty)
        base = base or _locate_quietly(config.get("base_model_name_or_path"))
    try:
        known = {finding.subject for finding in findings}
        found = () if weights.damage else _against_layout(weights, config if is_adapter else None, base)
        findings += [finding for finding in found if finding.subject not in known]
    except Exception as error:  # Any library, on any config.
        skipped = f"names and shapes were not compared with the architecture: {one_line(error)}"
        findings.append(Finding("note", "layout", skipped))
    findings += _values(weights, config if is_adapter else None)
    if asked and is_adapter and skipped and not has_errors(findings):
        raise InputError(f"no verdict: the values are in order, but {skipped}")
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


def _against_layout(weights: Weights, adapter: dict[str, Any] | None, base: Path | None) -> Iterator[Finding]:
    if adapter is None:
        options = layouts.of_model(weights.folder)
    elif base is None:
        raise ValueError("the base model is not at hand; give --base")
    elif not adapter:
        yield from factors.against_base(weights, base)
        return
    else:
        options = layouts.of_adapter(adapter, base)
    layout = max(options, key=lambda option: option.overlap(weights.shapes))
    pruned = adapter is not None and adapter.get("peft_type") == "ADALORA"
    for name, want in layout.shapes.items():
        if name not in weights.shapes:
            if name not in layout.optional:
                yield Finding("error", name, "missing")
        elif want and not pruned and weights.shapes[name] != want:
            yield Finding("error", name, f"shape {weights.shapes[name]}, expected {want}")
    if adapter and (extra := [name for name in weights.shapes if name not in layout.shapes.keys() | layout.optional]):
        yield Finding("error", extra[0], f"the base has no place for it, or for {len(extra) - 1} more such tensors")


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
