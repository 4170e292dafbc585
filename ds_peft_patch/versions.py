"""The upstream versions that the patches need, and those that the tests cover."""

from __future__ import annotations

import re
import sys

from ds_peft_patch.errors import warn_once

# Below these (major, minor) releases, a library's patches stand down.
SUPPORTED = {
    "torch": (2, 4),
    "deepspeed": (0, 16),
    "peft": (0, 14),
    "transformers": (4, 49),
    "accelerate": (0, 26),  # what the oldest supported transformers asks for
    "diffusers": (0, 33),
}
# Oldest and newest tested (major, minor) release.
TESTED = {
    "torch": ((2, 4), (2, 13)),
    "deepspeed": ((0, 16), (0, 20)),
    "peft": ((0, 14), (0, 22)),
    "transformers": ((4, 49), (5, 27)),
    "accelerate": ((1, 4), (1, 16)),
    "diffusers": ((0, 33), (0, 43)),
}


def installed(package: str) -> str | None:
    """The version that is imported, which for a copy inside a repository is not the one that pip knows."""
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def tested_range(package: str) -> str:
    return " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in TESTED[package]))


def is_tested(package: str, version: str) -> bool:
    oldest, newest = TESTED[package]
    return oldest <= _release(version) <= newest


def too_old(package: str) -> str:
    """A sentence that says so if the installed `package` is below the supported version, or ""."""
    version = installed(package) if package in SUPPORTED else None
    if not version or _release(version) >= SUPPORTED[package]:
        return ""
    return f"{package} {version} is older than {'.'.join(map(str, SUPPORTED[package]))}"


def warn_if_untested() -> None:
    untested = [
        f"{package} {version} (tested: {tested_range(package)})"
        for package in TESTED
        if (version := installed(package)) and not is_tested(package, version) and not too_old(package)
    ]
    if untested:
        warn_once(f"not tested with {', '.join(untested)}. `ds-peft-patch doctor` shows which patches apply.")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
