"""The accelerator, as DeepSpeed sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from deepspeed.accelerator import DeepSpeedAccelerator


def accelerator() -> DeepSpeedAccelerator:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def make_current(device: torch.device) -> None:
    """For DeepSpeed's code, which uses the thread's current device. A new thread starts on the first of the host."""
    if device.type != "cpu":
        accelerator().set_device(device.index)
