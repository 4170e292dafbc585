"""The environment variables. Each is read when it is needed, so a script may set them after the import."""

from __future__ import annotations

import contextlib
import os

from ds_peft_patch.errors import warn_once

DEFAULT_TIMEOUT = 1800.0


def _switch(variable: str) -> bool | None:
    text = os.environ.get(variable, "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    if text not in ("", "auto"):
        warn_once(f"ignoring {variable}={text!r}: use 1 or 0.")
    return None


def activation() -> bool | None:
    """True: on in every process. False: off even when imported. None: on when imported."""
    return _switch("DS_PEFT_PATCH")


def lockstep() -> bool | None:
    """None stands for `auto`."""
    return _switch("DS_PEFT_PATCH_LOCKSTEP")


def log_level() -> str | None:
    text = os.environ.get("DS_PEFT_PATCH_LOG", "").strip().upper()
    if text in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
        return text
    if text:
        warn_once(f"ignoring DS_PEFT_PATCH_LOG={text!r}: use debug, info, warning or error.")
    return None


def skipped() -> set[str]:
    return set(os.environ.get("DS_PEFT_PATCH_SKIP", "").replace(",", " ").split())


def timeout(default: float = DEFAULT_TIMEOUT) -> float:
    """Seconds to wait for a rank that neither comes nor shows that it never will."""
    text = os.environ.get("DS_PEFT_PATCH_TIMEOUT", "").strip()
    with contextlib.suppress(ValueError):
        if text and (seconds := float(text)) > 0:
            return seconds
    if text:
        warn_once(f"ignoring DS_PEFT_PATCH_TIMEOUT={text!r}: use a positive number of seconds.")
    return default
