"""The accelerator, as DeepSpeed sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ds_peft_patch.runtime import runtime

if TYPE_CHECKING:
    from deepspeed.accelerator import DeepSpeedAccelerator


def accelerator() -> DeepSpeedAccelerator:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def compute_device() -> torch.device:
    return torch.device(accelerator().current_device_name())


def note_write() -> None:
    """Call after changing shards, so that the responder's stream can wait for the change."""
    runtime.generation += 1
    if not accelerator().is_synchronized_device():
        event = accelerator().Event()
        event.record()
        runtime.last_write = event
