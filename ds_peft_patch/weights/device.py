"""The accelerator, as DeepSpeed sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from deepspeed.accelerator import DeepSpeedAccelerator


def accelerator() -> DeepSpeedAccelerator:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def compute_device() -> torch.device:
    return torch.device(accelerator().current_device_name())
