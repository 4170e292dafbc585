"""The range of upstream versions that the tests cover."""

from __future__ import annotations

import re

from ds_peft_patch.errors import warn_once

# Oldest and newest tested (major, minor) release.
TESTED = {
    "torch": ((2, 13), (2, 13)),
    "deepspeed": ((0, 16), (0, 20)),
    "peft": ((0, 14), (0, 22)),
    "transformers": ((4, 49), (5, 27)),
    "accelerate": ((1, 4), (1, 16)),
    "diffusers": ((0, 33), (0, 43)),
}


def installed(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def tested_range(package: str) -> str:
    return " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in TESTED[package]))


def is_tested(package: str, version: str) -> bool:
    oldest, newest = TESTED[package]
    return oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest


def warn_if_untested() -> None:
    untested = [
        f"{package} {version} (tested: {tested_range(package)})"
        for package in TESTED
        if (version := installed(package)) and not is_tested(package, version)
    ]
    if untested:
        warn_once(f"not tested with {', '.join(untested)}. `ds-peft-patch doctor` shows which patches apply.")
