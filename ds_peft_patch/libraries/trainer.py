"""Training after `trainer.evaluate()`, which has started an engine without an optimizer."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from transformers import Trainer


def remember_config(call: Call[T], trainer: Trainer, inference: bool) -> T:
    """For an evaluation, Trainer deletes the optimizer and the scheduler from the config."""
    if inference:
        trainer._zero_patch_config = copy.deepcopy(_config(trainer))
    return call()


def train(call: Call[T], trainer: Trainer) -> T:
    if (before := vars(trainer).pop("_zero_patch_config", None)) and (engine := trainer.deepspeed) is not None:
        engine.destroy()
        trainer.deepspeed, trainer.model_wrapped = None, trainer.model
        trainer.accelerator._models[:] = [model for model in trainer.accelerator._models if model is not engine]
        trainer.accelerator.deepspeed_engine_wrapped = None
        _config(trainer).clear()
        _config(trainer).update(before)
    return call()


def _config(trainer: Trainer) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config
