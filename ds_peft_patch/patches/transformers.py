"""Patches of transformers, and of the accelerate set-up under its Trainer."""

from __future__ import annotations

from typing import Any

from ds_peft_patch import adapters, ranks, saving, zero
from ds_peft_patch.patches.common import Original, with_true_shapes
from ds_peft_patch.patching import bind, patch, replaced

_MODELING = "transformers.modeling_utils"


@patch("single_rank", "transformers.training_args", "TrainingArguments.__post_init__")
def trainer_without_launcher(original: Original, arguments: Any) -> None:
    """accelerate settles here whether the job is distributed, long before DeepSpeed looks for a launcher."""
    if zero.launch.is_zero3(arguments.deepspeed):
        zero.launch.become_single_rank()
    original(arguments)


@patch("single_rank", "accelerate", "DeepSpeedPlugin.__post_init__")
def accelerate_without_launcher(original: Original, plugin: Any) -> None:
    original(plugin)
    if plugin.hf_ds_config.is_zero3():
        zero.launch.become_single_rank()


patch("num_parameters", _MODELING, "ModuleUtilsMixin.num_parameters")(with_true_shapes)


@patch("generate", "transformers.generation.utils", "GenerationMixin.generate", needs=("synced_gpus",))
def generate_to_any_length(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 5:  # synced_gpus is among them
        return original(model, *args, **kwargs)
    synced = kwargs.pop("synced_gpus", None)
    return zero.entries.generate(model, synced, lambda synced: original(model, *args, synced_gpus=synced, **kwargs))


@patch("model_save", _MODELING, "PreTrainedModel.save_pretrained", needs=("state_dict", "max_shard_size"))
def save_whole_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers writes the placeholders, or drops them as tensors that share memory."""
    arguments = bind(original, (model, *args), kwargs)
    folder, given = arguments["save_directory"], arguments["state_dict"]
    if not zero.shards.has_partitioned(model) or saving.staging.is_file(folder):
        return original(model, *args, **kwargs)

    def save(folder: str, state: Any) -> None:
        # Under ZeRO-3, 5.x notes the key conversions that it tried, not those that it used, and would undo them all.
        with replaced(model, "_weight_conversions", None):
            original(**{**arguments, "save_directory": folder, "state_dict": state})

    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved, through PEFT.
        params, state = adapters.state.needed(model, model.peft_config, given), None
    else:
        state = zero.reads.with_marks(model, given)
        params = zero.shards.partitioned_in([value for value in state.values() if zero.shards.is_partitioned(value)])
    if arguments["push_to_hub"]:  # It uploads the folder that it writes, so it cannot work in parts.
        return save(folder, given if state is None else zero.reads.whole_state(state, "saving the model", "cpu"))

    def write(staging: str) -> None:
        if state is None:
            save(staging, given)
        else:
            saving.streaming.write_model(state, staging, arguments["max_shard_size"], save)

    return saving.staging.save_folder(params, folder, write, arguments["is_main_process"])


@patch("load_adapter", "transformers.integrations.peft", "PeftAdapterMixin.load_adapter")
def load_on_every_rank(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Under ZeRO-3, transformers 5 loads on rank 0 and broadcasts only what is partitioned. A new adapter is not."""
    import transformers

    if transformers.__version__.startswith("4.") or not transformers.integrations.is_deepspeed_zero3_enabled():
        return original(model, *args, **kwargs)
    return zero.loading.from_first_rank(model, "loading an adapter", lambda: original(model, *args, **kwargs))


@patch("trainer_save", "transformers.trainer", "Trainer.save_model")
def save_through_the_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Trainer has the engine gather every weight, then keeps too few (5.x) or the wrong module's (after a merge).

    Told that there is no engine, it calls the model's own `save_pretrained` on the saving rank.
    """
    model, engine = trainer.model, getattr(trainer, "deepspeed", None)
    params = zero.shards.partitioned_in(model)
    is_engines_model = getattr(engine, "module", None) is model and not hasattr(model, "peft_config")
    if not params or is_engines_model or not hasattr(model, "save_pretrained"):
        return original(trainer, *args, **kwargs)
    channel = zero.transfer.channel_of(params[0])
    with replaced(trainer, "is_deepspeed_enabled", False), ranks.company.together(channel, "saving", "Trainer"):
        return original(trainer, *args, **kwargs)
