"""Patches of transformers, and of the accelerate set-up under its Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_peft_patch import engine, libraries
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from accelerate import DeepSpeedPlugin
    from transformers import PreTrainedModel, Trainer, TrainingArguments

    from ds_peft_patch.weights.gather import StateDict


@names.SINGLE_RANK.wraps("transformers.training_args:TrainingArguments.__post_init__")
def trainer_without_launcher(call: Call[None], arguments: TrainingArguments, /) -> None:
    """accelerate settles here whether the job is distributed, long before DeepSpeed looks for a launcher."""
    engine.launch.before_training_arguments(call, arguments)


@names.SINGLE_RANK.wraps("accelerate:DeepSpeedPlugin.__post_init__")
def accelerate_without_launcher(call: Call[None], plugin: DeepSpeedPlugin, /) -> None:
    """The same without Trainer."""
    engine.launch.after_accelerate_plugin(call, plugin)


@names.GENERATE.wraps("transformers.generation.utils:GenerationMixin.generate")
def generate_to_any_length(call: Call[T], model: PreTrainedModel, /, synced_gpus: bool | None) -> T:
    """A rank that has finished still holds shards that the others need."""
    return libraries.transformers.generate(call, model, synced_gpus)


@names.MODEL_SAVE.wraps("transformers.modeling_utils:PreTrainedModel.save_pretrained")
def save_whole_model(
    call: Call[None],
    model: PreTrainedModel,
    /,
    save_directory: str,
    state_dict: StateDict | None,
    max_shard_size: int | str,
) -> None:
    """transformers writes the placeholders, or drops them as tensors that share memory."""
    libraries.transformers.save(call, model, save_directory, state_dict, max_shard_size)


@names.FROM_PRETRAINED.wraps("transformers.modeling_utils:PreTrainedModel.from_pretrained")
@names.FROM_PRETRAINED.wraps("transformers.modeling_utils:PreTrainedModel._from_config")
def partition_if_all_ranks_do(call: Call[T], cls: type[PreTrainedModel], /) -> T:
    """On one rank it hangs, and inside a zero.Init of the user's it loads nothing."""
    return libraries.pretrained.build(call, cls)


@names.FROM_PRETRAINED.wraps("transformers.modeling_utils:_load_state_dict_into_zero3_model", optional=True)
def load_what_was_misnamed(call: Call[tuple[list[str], set[str]]], state_dict: StateDict) -> tuple[list[str], set[str]]:
    """It drops a weight that a renaming matches by accident, such as DeepSeek V4's last norm."""
    return libraries.pretrained.load_what_was_misnamed(call, state_dict)


@names.FROM_PRETRAINED.wraps("transformers.modeling_utils:_load_state_dict_into_zero3_model", optional=True)
def load_what_fits(call: Call[T], model_to_load: PreTrainedModel, state_dict: StateDict) -> T:
    """It fails on a head of another size, even with `ignore_mismatched_sizes`."""
    return libraries.pretrained.load_what_fits(call, model_to_load, state_dict)


@names.TRAINER_EVALUATE.wraps("transformers.trainer:deepspeed_init")
def remember_config(call: Call[T], trainer: Trainer, inference: bool) -> T:
    """An evaluation spoils the config for training."""
    return libraries.trainer.remember_config(call, trainer, inference)


@names.TRAINER_EVALUATE.wraps("transformers.trainer:Trainer.train")
def train_after_evaluation(call: Call[T], trainer: Trainer, /) -> T:
    """It would train on the evaluation's engine."""
    return libraries.trainer.train(call, trainer)


@names.LOAD_ADAPTER.wraps("transformers.integrations.peft:PeftAdapterMixin.load_adapter")
def load_on_every_rank(call: Call[T], model: PreTrainedModel, /) -> T:
    """Under ZeRO-3, transformers 5 loads on rank 0 and broadcasts only what is partitioned. A new adapter is not."""
    return libraries.transformers.load_adapter(call, model)


@names.TRAINER_SAVE.wraps("transformers.trainer:Trainer.save_model")
def save_through_the_model(call: Call[None], trainer: Trainer, /) -> None:
    """Trainer has the engine gather every weight, then keeps too few (5.x) or the wrong module's (after a merge)."""
    libraries.transformers.save_from_trainer(call, trainer)
