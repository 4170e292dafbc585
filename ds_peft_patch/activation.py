"""Switching the plugin on and off, and the triggers that start its core when a job first uses ZeRO-3."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ds_peft_patch import settings
from ds_peft_patch.architectures import registry
from ds_peft_patch.errors import warn_once
from ds_peft_patch.patches import CONFIG_TRIGGER, CORE, TRIGGERS
from ds_peft_patch.patching import PatchStatus, patcher
from ds_peft_patch.upstream import (
    ENGINE,
    INIT,
    INIT_BASE,
    DeepSpeedEngine,
    HfDeepSpeedConfig,
    Init,
)
from ds_peft_patch.wrapping import Call


def enable() -> None:
    """Apply the patches when the job uses ZeRO-3, or now if it already does. Does nothing under DS_PEFT_PATCH=0."""
    if settings.activation() is False:
        return
    if _has_used_zero3():
        from ds_peft_patch.weights import construction

        with construction.suspended():  # An open zero.Init would erase the wrappers around constructors.
            patcher.enable()
            _start()
    else:
        patcher.enable()
    if unknown := settings.skipped() - set(status()):
        warn_once(f"DS_PEFT_PATCH_SKIP names no built-in patch: {', '.join(sorted(unknown))}. See status().")


def disable() -> None:
    """Restore the originals, and leave no thread or hook behind. In a running job, call it on every rank."""
    if CORE.on:
        from ds_peft_patch.core import Core

        Core.get().close()
    patcher.disable()


@contextmanager
def disabled() -> Iterator[None]:
    """Run a block on the unpatched libraries."""
    was_enabled = patcher.enabled
    disable()
    try:
        yield
    finally:
        if was_enabled:
            enable()


def status() -> dict[str, PatchStatus]:
    """Each patch's state (applied, pending, skipped or failed) and the reason, by name."""
    return patcher.status()


@TRIGGERS.wraps(f"{INIT}.__init__")
def _on_init(call: Call[None], init: Init, /) -> None:
    """Start before zero.Init is entered: at its exit it puts back each module's constructor as it found it."""
    if call.get("enabled") is not False or call.get("module") is not None:
        _start()
    call()
    if CORE.on and init.module is not None:
        from ds_peft_patch.step import engineless

        engineless.adopt_tree(init.module)


@TRIGGERS.wraps(f"{INIT_BASE}.__enter__")
def _on_enter(call: Call[None], init: Init, /) -> None:
    """The zero.Init may have been made before the plugin was imported."""
    if init.enabled and _start():
        from ds_peft_patch.weights import construction

        construction.on_enter()
    call()


@TRIGGERS.wraps(f"{ENGINE}.__init__")
def _on_engine(call: Call[None], deepspeed: DeepSpeedEngine, /) -> None:
    """`deepspeed.initialize` passes both arguments by name, so they are found under any other library's wrapper."""
    if getattr(call.get("config_class"), "zero_optimization_stage", 0) == 3:
        _start()
    if not CORE.on:
        return call()
    from ds_peft_patch.step import lifecycle

    return lifecycle.start_engine(call, deepspeed, call.get("model"))


@CONFIG_TRIGGER.wraps("transformers.integrations.deepspeed:HfDeepSpeedConfig.__init__")
def _on_config(call: Call[None], config: HfDeepSpeedConfig, /) -> None:
    """From now on transformers partitions what it loads, and a rank that loads alone must learn of the others."""
    call()
    if config.is_zero3():
        _start()


@TRIGGERS.installs("deepspeed")
@contextmanager
def _with_registered_architectures() -> Iterator[None]:
    registry.load_entry_points()
    yield


def _start() -> bool:
    """Returns whether the core is running."""
    if not patcher.started:
        try:
            importlib.import_module("deepspeed")
        except ImportError:  # That is for whoever needs DeepSpeed to report.
            return False
        if patcher.is_possible(CORE):
            from ds_peft_patch.core import Core

            Core.get().start()
        else:
            patcher.start()  # It warns.
    return CORE.on


def _has_used_zero3() -> bool:
    """For a plugin that is imported or enabled late."""
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if getattr(partitioning, "top_level_context", None) or getattr(getattr(partitioning, "Init", None), "param_id", 0):
        return True
    integration = sys.modules.get("transformers.integrations.deepspeed")
    return bool(getattr(integration, "is_deepspeed_zero3_enabled", bool)())
