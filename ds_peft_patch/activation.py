"""Switching the plugin on and off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ds_peft_patch import architectures, patches, settings  # noqa: F401 (importing them declares the patches)
from ds_peft_patch.errors import warn_once
from ds_peft_patch.patching import PatchStatus, ledger
from ds_peft_patch.runtime import runtime


def enable() -> None:
    """Apply every patch, now or when its library is imported. Does nothing under DS_PEFT_PATCH=0."""
    if settings.activation() is False:
        return
    ledger.apply_all()
    if unknown := settings.skipped() - set(ledger.names()):
        warn_once(f"DS_PEFT_PATCH_SKIP names no built-in patch: {', '.join(sorted(unknown))}. See status().")


def disable() -> None:
    """Restore the originals, and leave no thread or hook behind. In a running job, call it on every rank."""
    if ledger.active:
        runtime.suspend()
    ledger.undo_all()


@contextmanager
def disabled() -> Iterator[None]:
    """Run a block on the unpatched libraries."""
    was_active = ledger.active
    disable()
    try:
        yield
    finally:
        if was_active:
            enable()


def status() -> dict[str, PatchStatus]:
    """Each patch's state (applied, pending, skipped or failed) and the reason, by name."""
    return ledger.status()
