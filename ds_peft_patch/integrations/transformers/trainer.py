"""transformers' Trainer: its saves, and training after an evaluation."""

from __future__ import annotations

import copy
from typing import Any

from ds_peft_patch.patches import MODEL_SAVE, PEFT_STATE_DICT, TRAINER_EVALUATE, TRAINER_SAVE, TRUE_WEIGHTS
from ds_peft_patch.ranks.threads import is_background_thread
from ds_peft_patch.upstream import (
    Trainer,
)
from ds_peft_patch.weights import first_weight, transfer
from ds_peft_patch.wrapping import Call, T, replaced


@TRAINER_SAVE.wraps("transformers.trainer:Trainer.save_model")
def _save_through_model(call: Call[None], trainer: Trainer, /) -> None:
    """Trainer has the engine gather every weight, then keeps too few (5.x) or the wrong module's (after a merge).

    Told that there is no engine, it calls the model's own `save_pretrained` on the saving rank.
    """
    model, engine = trainer.model, getattr(trainer, "deepspeed", None)
    is_engines_model = getattr(engine, "module", None) is model and not hasattr(model, "peft_config")
    saves_whole = TRUE_WEIGHTS.on or (PEFT_STATE_DICT if hasattr(model, "peft_config") else MODEL_SAVE).on
    if not saves_whole or not (weight := first_weight(model)):
        return call()
    channel = transfer.channel_of(weight)
    # The engine's own way needs every rank, and writes a whole checkpoint unless it may gather.
    may_use_engine = is_engines_model and not is_background_thread()
    if may_use_engine and len(channel.together("saving", "Trainer's engine").notes) == channel.size:
        return call()
    if not is_engines_model and not hasattr(model, "save_pretrained"):
        return call()
    if is_background_thread():  # The training loop reads that flag too.
        with replaced(twin := copy.copy(trainer), "is_deepspeed_enabled", False):
            return call(self=twin)
    with replaced(trainer, "is_deepspeed_enabled", False), channel.join("saving", "Trainer"):
        return call()


@TRAINER_EVALUATE.wraps("transformers.trainer:deepspeed_init")
def _remember_config(call: Call[T], trainer: Trainer, inference: bool) -> T:
    """For an evaluation, Trainer deletes the optimizer and the scheduler from the config."""
    if inference:
        trainer._zero_patch_config = copy.deepcopy(_config(trainer))
    return call()


@TRAINER_EVALUATE.wraps("transformers.trainer:Trainer.train")
def _train(call: Call[T], trainer: Trainer, /) -> T:
    """Trainer would go on with the evaluation's engine, which has no optimizer."""
    if (before := trainer.__dict__.pop("_zero_patch_config", None)) and (engine := trainer.deepspeed) is not None:
        engine.destroy()
        trainer.deepspeed, trainer.model_wrapped = None, trainer.model
        trainer.accelerator._models[:] = [model for model in trainer.accelerator._models if model is not engine]
        trainer.accelerator.deepspeed_engine_wrapped = None
        _config(trainer).clear()
        _config(trainer).update(before)
    return call()


def _config(trainer: Trainer) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config
