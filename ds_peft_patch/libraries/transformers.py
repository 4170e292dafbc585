"""Saving, loading adapters and generating in transformers."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ds_peft_patch import adapters
from ds_peft_patch.engine import hooks
from ds_peft_patch.engine.tracking import engine_of
from ds_peft_patch.ranks.stacks import is_bystander
from ds_peft_patch.runner import generation
from ds_peft_patch.saving.save import Save
from ds_peft_patch.weights import gather, loading, transfer
from ds_peft_patch.weights.finding import first_sharded, sharded_in
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

_MAY_SAVE = "should_save_on_this_rank"


def save(call: Call[None], model: PreTrainedModel, folder: str, given: StateDict | None, part_size: int | str) -> None:
    if not first_sharded(model):
        return call()

    def write(path: str, state: StateDict | None) -> None:
        # Under ZeRO-3, 5.x notes the key conversions that it tried, not those that it used, and would undo them all.
        with replaced(model, "_weight_conversions", None), replaced(model, _MAY_SAVE, lambda *_, **__: willing):
            call(save_directory=path, state_dict=given if state is None else state)

    willing = call.get("is_main_process")
    if "is_main_process" not in call.kwargs:  # 5.x writes on rank 0 only, but a rank that is named needs its own copy.
        willing = getattr(model, _MAY_SAVE, bool)(willing)
    job = Save(folder, write, part_size=part_size, willing=willing, uploads=call.get("push_to_hub"))
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved, through PEFT.
        job.reads = adapters.state.needed(model, model.peft_config, given)
    else:
        job.state = gather.with_parameters(model, given)
    return job.run()


def save_from_trainer(call: Call[None], trainer: Trainer) -> None:
    """Told that there is no engine, Trainer calls the model's own `save_pretrained` on the saving rank."""
    model, engine = trainer.model, getattr(trainer, "deepspeed", None)
    is_engines_model = getattr(engine, "module", None) is model and not hasattr(model, "peft_config")
    if not (weight := first_sharded(model)):
        return call()
    channel = transfer.channel_of(weight)
    # The engine's own way needs every rank, and writes a whole checkpoint unless it may gather.
    if is_engines_model and not is_bystander() and len(channel.members("saving", "Trainer's engine")) == channel.size:
        return call()
    if not is_engines_model and not hasattr(model, "save_pretrained"):
        return call()
    if is_bystander():  # The training loop reads that flag too.
        with replaced(twin := copy.copy(trainer), "is_deepspeed_enabled", False):
            return call(self=twin)
    with replaced(trainer, "is_deepspeed_enabled", False), channel.join("saving", "Trainer"):
        return call()


def load_adapter(call: Call[T], model: PreTrainedModel) -> T:
    import transformers

    if transformers.__version__.startswith("4.") or not _is_zero3_live():
        return call()
    return loading.from_first_rank(call, model, "loading an adapter")


def _is_zero3_live() -> bool:
    from transformers.integrations import is_deepspeed_zero3_enabled

    return is_deepspeed_zero3_enabled()


def generate(call: Call[T], model: PreTrainedModel, synced_gpus: bool | None) -> T:
    """Ranks that finish early serve the rest. transformers' own remedy, `synced_gpus`, hangs unless all take part."""
    weights = sharded_in(model)
    if not weights and synced_gpus is None and _is_zero3_live():  # It would wait for all ranks after each token.
        return call(synced_gpus=False)
    if all(weight.gathered_by_user for weight in weights):
        return call()
    channel, what = transfer.channel_of(weights[0]), f"generating with {type(model).__name__}"
    with channel.join(what, weights[0].id, patient=True) as members, ExitStack() as stack:
        on_engine = len(members) == channel.size and hooks.is_hooked(model)
        if len(members) < channel.size:
            stack.enter_context(generation.kept_whole(weights, what))
        elif on_engine and (engine := engine_of(model)):
            stack.enter_context(engine.blocks.generating())
        in_step = on_engine and channel.together(what, "in step").agreed
        return call() if in_step or synced_gpus else call(synced_gpus=False)
