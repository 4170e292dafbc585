"""Reads a DeepSpeed or accelerate config. It takes whatever it can understand, and says which library would not."""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hjson
import yaml

from ds_peft_patch.cli import kinds, limits
from ds_peft_patch.cli.config_rules import NO_LOCKSTEP, UNIFORM
from ds_peft_patch.cli.report import Finding, InputError, one_line

# Options of accelerate's `deepspeed_config`, and the DeepSpeed settings that it turns them into.
_ACCELERATE_OPTIONS = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
}
_BUILT_IN = re.compile(r"zero([01]|[23](?=$|_))(_offload)?")
_NOT_PARTITIONED = ", and at this stage no weight is partitioned"
_RESAVE = "Save it as plain JSON in UTF-8, without a byte order mark."


def read(path: Path) -> tuple[dict[str, Any] | None, list[Finding]]:
    """The DeepSpeed settings that the file comes to, if any, and what is wrong with the files themselves."""
    findings: list[Finding] = []
    content = _parse(path, findings)
    if (kind := kinds.of(content)) is kinds.Kind.UNKNOWN:
        raise InputError(f"{path}: {kinds.refusal(content)}")
    if kind is kinds.Kind.ACCELERATE:
        return _from_accelerate(content, path, findings), findings
    if kind is kinds.Kind.RECIPE:
        return _from_recipe(content.get("deepspeed"), path, findings), findings
    if _is_yaml(path):
        findings.append(Finding("error", path.name, "DeepSpeed does not read YAML", _RESAVE))
    return content, findings


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _parse(path: Path, findings: list[Finding]) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    if path.stat().st_size > limits.BYTES:
        raise InputError(f"{path} is no config: it has more than {limits.BYTES:,} bytes")
    data = path.read_bytes()
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "cp1252", errors="replace")
        problem = "it is not UTF-8, so DeepSpeed, accelerate and Trainer cannot read it"
        findings.append(Finding("error", path.name, problem, "Save it as UTF-8."))
    try:
        if _is_yaml(path):
            limits.enforce(yaml.compose(text, yaml.SafeLoader))
        limits.enforce(content := yaml.safe_load(text) if _is_yaml(path) else _parse_json(text, path.name, findings))
    except RecursionError:
        raise InputError(f"{path} cannot be parsed: it is nested more than {limits.DEPTH} deep") from None
    except (ValueError, yaml.YAMLError, IndexError) as error:
        raise InputError(f"{path} cannot be parsed: {one_line(error)}") from None
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} holds no settings")
    return content


def _parse_json(text: str, name: str, findings: list[Finding]) -> Any:
    """DeepSpeed reads Hjson, which allows comments. accelerate, and so Trainer, reads strict JSON."""

    def note_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                findings.append(Finding("error", key, "it appears twice, which DeepSpeed rejects", "Keep one."))
        return dict(pairs)

    content = hjson.loads(text.removeprefix("\ufeff"), object_pairs_hook=note_duplicates)
    try:
        json.loads(text)
    except ValueError as error:
        problem = f"it is not strict JSON ({error}), so Trainer and accelerate cannot read it"
        findings.append(Finding("warning" if _deepspeed_reads(text) else "error", name, problem, _RESAVE))
    return content


def _deepspeed_reads(text: str) -> bool:
    try:
        return hjson.loads(text) == hjson.loads(text.removeprefix("\ufeff"))
    except ValueError:
        return False


def _named_file(name: str, key: str, level: str, path: Path, findings: list[Finding]) -> Path | None:
    """The libraries look for it from the working directory. `level` is for one that lies elsewhere."""
    if (file := Path(name).expanduser()).is_file():
        return file
    found = next((folder / file for folder in path.resolve().parents if (folder / file).is_file()), None)
    problem = f"{name} does not exist from the working directory" + (f"; {found} was read instead" if found else "")
    findings.append(Finding(level if found else "error", key, problem, "Give an absolute path."))
    return found


def _from_recipe(value: object, path: Path, findings: list[Finding]) -> dict[str, Any] | None:
    """The `deepspeed:` of a file of training arguments, such as LLaMA-Factory's or axolotl's."""
    if isinstance(value, dict):
        return value
    if not value:
        problem = "these training arguments name no DeepSpeed config, so no weight is partitioned unless the launcher"
        findings.append(
            Finding("note", "deepspeed", f"{problem} has one", "If accelerate starts it, examine that file.")
        )
        return None
    if built_in := _BUILT_IN.fullmatch(str(value)):
        problem = f"{value} is a config that ms-swift ships, for stage {built_in[1]}. Only files are examined"
        findings.append(Finding("note", "deepspeed", problem + ("" if built_in[1] == "3" else _NOT_PARTITIONED)))
        return None
    file = _named_file(str(value), "deepspeed", "warning", path, findings)
    return _parse_deepspeeds(file, findings) if file else None


def _parse_deepspeeds(file: Path, findings: list[Finding]) -> dict[str, Any] | None:
    if kinds.of(content := _parse(file, findings)) is kinds.Kind.DEEPSPEED:
        return content
    findings.append(Finding("error", file.name, "it is named as a DeepSpeed config, but is none"))
    return None


def _parallelism(section: object) -> Iterator[Finding]:
    for key, size in section.items() if isinstance(section, dict) else ():
        if re.fullmatch(r"(parallelism_config_)?(tp|sp|cp)_size", str(key)) and size not in (None, 1, "1"):
            yield Finding("warning", f"parallelism_config.{key}", NO_LOCKSTEP, UNIFORM)


def _from_accelerate(content: dict[str, Any], path: Path, findings: list[Finding]) -> dict[str, Any] | None:
    options = content.get("deepspeed_config") or {}
    if not isinstance(options, dict):
        raise InputError(f"{path}: deepspeed_config must be a mapping, with deepspeed_config_file for a file")
    if content.get("distributed_type") != "DEEPSPEED":
        problem = f"it is {content.get('distributed_type')!r}, so accelerate does not set up DeepSpeed"
        findings.append(Finding("warning", "distributed_type", problem, "Set it to DEEPSPEED."))
        return None
    findings += _parallelism(content.get("parallelism_config"))
    settings: dict[str, Any] = {}
    if named := options.get("deepspeed_config_file"):
        for name in [*filter(_ACCELERATE_OPTIONS.__contains__, options), *content.keys() & {"mixed_precision"}]:
            problem = "accelerate refuses it beside deepspeed_config_file"
            findings.append(Finding("error", name, problem, f"Move it into {named}."))
        file = _named_file(str(named), "deepspeed_config_file", "error", path, findings)
        if not (settings := (file and _parse_deepspeeds(file, findings)) or {}):
            return None
    else:
        for option, value in ({"zero_stage": 2} | options).items():
            if option in _ACCELERATE_OPTIONS and value is not None:
                *sections, key = _ACCELERATE_OPTIONS[option].split(".")
                section = settings
                for name in sections:
                    section = section.setdefault(name, {})
                section[key] = value
        if content.get("mixed_precision") in ("fp16", "bf16"):
            settings[content["mixed_precision"]] = {"enabled": True}
    if options.get("zero3_init_flag") is False:
        problem = "transformers may still partition every model that is loaded while a ZeRO-3 config is live"
        findings.append(Finding("note", "zero3_init_flag", problem, "Nothing: the plugin runs such models."))
    return settings
