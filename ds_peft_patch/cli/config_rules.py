"""Settings that will cause trouble: those that the installed DeepSpeed rejects, and those that limit the plugin."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from ds_peft_patch import versions
from ds_peft_patch.cli.report import Finding, one_line

_ZERO = "zero_optimization."
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
NO_LOCKSTEP = "lockstep stands down, so ranks that run different modules hang or train wrongly"
UNIFORM = "Remove it, or give every rank the same kinds of input."

# setting: (its harmless values, what follows from any other, the fix)
_LIMITS: dict[str, tuple[tuple[Any, ...], str, str]] = {
    _ZERO + "zero_quantized_nontrainable_weights": (
        (False,),
        f"the plugin refuses to merge or load into quantized shards, and {NO_LOCKSTEP}",
        "Remove it, or save the adapter and merge it in another run.",
    ),
    _ZERO + "offload_param.device": (
        ("none", "cpu"),
        f"with weights on NVMe every rank must take part in a save, casts are refused, and {NO_LOCKSTEP}",
        'Use "cpu" if the weights fit.',
    ),
    _ZERO + "zero_quantized_weights": ((False,), NO_LOCKSTEP, UNIFORM),
    _ZERO + "zero_hpz_partition_size": ((0, 1), NO_LOCKSTEP, UNIFORM),
    _ZERO + "mics_shard_size": ((-1, 0), NO_LOCKSTEP, UNIFORM),
    _ZERO + "zenflow": ((), NO_LOCKSTEP, UNIFORM),
    "tensor_parallel.autotp_size": ((0, 1), NO_LOCKSTEP, UNIFORM),
    "sequence_parallel_size": ((1,), NO_LOCKSTEP, UNIFORM),
    "compile.deepcompile": ((False,), NO_LOCKSTEP, UNIFORM),
}


def examine(settings: dict[str, Any], ask_deepspeed: bool = True) -> list[Finding]:
    accepted: dict[str, Any] = {_BATCH[1]: 1}
    findings = [*_rejected(_without_auto(settings), accepted), *_misplaced(settings)] if ask_deepspeed else []
    findings += _batch_sizes(settings)
    settings = _as_deepspeed_reads(settings, accepted) if ask_deepspeed else settings
    rejected = {finding.subject for finding in findings}
    stage = _lookup(settings, _ZERO + "stage")
    if stage not in (3, "3", "auto"):
        return [*findings, Finding("note", _ZERO + "stage", "it is not 3, so no weight is partitioned")]
    for setting, (harmless, problem, fix) in _LIMITS.items():
        if setting not in rejected and _lookup(settings, setting) not in (None, "auto", *harmless):
            findings.append(Finding("warning", setting, problem, fix))
    if _lookup(settings, _ZERO + "stage3_gather_16bit_weights_on_model_save") in (None, False):
        problem = "it is off, so after full fine-tuning Trainer saves only shards; adapters are not affected"
        fix = "Set it to true unless you train an adapter."
        findings.append(Finding("note", _ZERO + "stage3_gather_16bit_weights_on_model_save", problem, fix))
    return findings


def _lookup(settings: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Trainer and accelerate fill these in before DeepSpeed sees them."""
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in settings.items() if v != "auto"}


def _batch_sizes(settings: dict[str, Any]) -> Iterator[Finding]:
    """DeepSpeed's own check of these needs the number of ranks."""
    sizes = {key: settings[key] for key in _BATCH if settings.get(key) not in (None, "auto")}
    for key, size in sizes.items():
        if not isinstance(size, int | float) or size < 1 or size % 1:
            yield Finding("error", key, f"{size!r} is not a positive whole number", 'Give one, or "auto".')
            return
    if len(sizes) == 3 and sizes[_BATCH[0]] % (sizes[_BATCH[1]] * sizes[_BATCH[2]]):
        problem = f"on no number of ranks is it {_BATCH[1]} x {_BATCH[2]} x ranks"
        yield Finding("error", _BATCH[0], problem, "Remove it; DeepSpeed works it out.")


def _zero_fields() -> dict[str, Any]:
    """The fields of `zero_optimization`, under each name that DeepSpeed accepts."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return {
        key: field for name, field in DeepSpeedZeroConfig.model_fields.items() for key in (name, field.alias) if key
    }


def _as_deepspeed_reads(settings: dict[str, Any], accepted: dict[str, Any]) -> dict[str, Any]:
    """With aliases and deprecated keys resolved, and each value under all its names."""
    from deepspeed.runtime.config import DeepSpeedConfig

    read, written = DeepSpeedConfig(copy.deepcopy(accepted)).zero_config, settings.get("zero_optimization")
    values, fields = read.model_dump(), _zero_fields()
    open_ = [fields.get(key) for key, value in written.items() if value == "auto"] if isinstance(written, dict) else []
    names = {id(field): name for name, field in type(read).model_fields.items()}
    zero = {key: "auto" if any(f is each for each in open_) else values.get(names[id(f)]) for key, f in fields.items()}
    return settings | {"zero_optimization": zero}


def _misplaced(settings: dict[str, Any]) -> Iterator[Finding]:
    """DeepSpeed ignores what it does not know at the top level."""
    fields, zero = _zero_fields(), settings.get("zero_optimization")
    for key in [key for key in settings if key in fields and key not in _top_level()]:
        yield Finding("warning", key, "DeepSpeed ignores it here", "Move it into zero_optimization.")
    for key in [key for key in zero if key in fields] if isinstance(zero, dict) else ():
        if (extra := fields[key].json_schema_extra or {}).get("deprecated"):
            fix = f"Use {extra['new_param']}." if extra.get("new_param") else "Remove it."
            yield Finding("note", _ZERO + str(key), "it is deprecated", fix)


def _top_level() -> set[str]:
    from deepspeed.runtime import constants

    return {value for name, value in vars(constants).items() if isinstance(value, str) and "DEFAULT" not in name}


def _rejected(settings: dict[str, Any], accepted: dict[str, Any]) -> Iterator[Finding]:
    """DeepSpeed stops at the first fault. To find all, add the settings to `accepted` one at a time."""

    def add(section: dict[str, Any], pending: dict[str, Any], prefix: str) -> Iterator[Finding]:
        for key, value in sorted(pending.items(), key=lambda item: item[0] != "stage"):  # Others depend on the stage.
            section[key] = value
            if not (objection := _objection(accepted)):
                continue
            section[key] = {}
            if isinstance(value, dict) and value and not _objection(accepted):
                yield from add(section[key], value, f"{prefix}{key}.")
            else:
                del section[key]
                problem = f"DeepSpeed {versions.installed('deepspeed')} rejects it: {objection}"
                outer = prefix == _ZERO and key in _top_level() and key not in _zero_fields()
                fix = "Move it to the top level." if outer else "Remove it, or correct its name or value."
                yield Finding("error", f"{prefix}{key}", problem, fix)

    return add(accepted, {key: value for key, value in settings.items() if key not in _BATCH}, "")


def _objection(settings: dict[str, Any]) -> str:
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(settings))
    except Exception as error:  # It raises anything from AssertionError to pydantic's ValidationError.
        details = getattr(error, "errors", None)
        return one_line(details()[0]["msg"] if callable(details) else error) or type(error).__name__
    return ""
