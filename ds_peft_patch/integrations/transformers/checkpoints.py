"""Trainer's checkpoints: resuming one from without DeepSpeed under ZeRO-3, the reverse, and keeping an adapter's small.

A job that resumes without DeepSpeed never starts the core, so these are in force from the import of Trainer.
"""

from __future__ import annotations

import copy
import weakref
from pathlib import Path

from ds_peft_patch.checkpoints import into_whole, optimizers, trainer_files, whole_files
from ds_peft_patch.checkpoints.contents import Checkpoint, Stored, bare, some, tensors_of
from ds_peft_patch.checkpoints.zero_files import ZeroFiles
from ds_peft_patch.errors import CheckpointError, warn_once
from ds_peft_patch.patches import CHECKPOINTS, TRAINER_CHECKPOINTS
from ds_peft_patch.upstream import DeepSpeedEngine, Trainer
from ds_peft_patch.wrapping import Call, replaced

_TRAINER = "transformers.trainer:Trainer"
_trainers: weakref.WeakSet[Trainer] = weakref.WeakSet()


@TRAINER_CHECKPOINTS.wraps(f"{_TRAINER}.create_accelerator_and_postprocess")
def _start(call: Call[None], trainer: Trainer, /) -> None:
    """Under DeepSpeed, Trainer refuses `save_only_model` with `load_best_model_at_end`, as it could not load that."""
    _trainers.add(trainer)
    args, plugin = trainer.args, getattr(trainer.args, "deepspeed_plugin", None)
    if not (args.save_only_model and args.load_best_model_at_end and getattr(plugin, "zero_stage", 0) == 3):
        return call()
    with replaced(args, "save_only_model", False):
        return call()


# Under ZeRO-3


@TRAINER_CHECKPOINTS.wraps(f"{_TRAINER}._save_optimizer_and_scheduler")
def _save(call: Call[None], trainer: Trainer, /, output_dir: str) -> None:
    """If Trainer has saved only an adapter, as it does without DeepSpeed, the engine need not save the frozen base.

    DeepSpeed loads all of the frozen weights or none. So if the adapter has any, they stay, for stock to load.
    """
    if not _is_restorable(engine := trainer.model_wrapped) or not hasattr(trainer.model, "peft_config"):
        return call()
    from ds_peft_patch.checkpoints.into_shards import Restoration

    def is_enough() -> bool:
        tensors, saved = restoration.tensors, whole_files.of_adapters(Path(output_dir), trainer.model)
        if not saved or whole_files.of_model(Path(output_dir)):
            return False
        if any(name in tensors and not tensors[name].requires_grad for name in saved):
            return False
        # Where the file has names of its own, only its size shows a frozen weight.
        trained = sum(weight.shape.numel() for weight in restoration.trained)
        return sum(value.shape.numel() for value in saved.values()) <= trained

    if not any((restoration := Restoration(engine)).agree(lambda: trainer.args.should_save and is_enough())):
        return call()
    # With `exclude_frozen_parameters` their names would go too, and Trainer loads such a model strictly.
    with replaced(engine, "_get_zero_frozen_param_attributes", lambda _: None):
        return call()


@TRAINER_CHECKPOINTS.wraps("transformers.trainer:deepspeed_load_checkpoint")
def _load_into_engine(call: Call[None], deepspeed_engine: DeepSpeedEngine, checkpoint_path: str) -> None:
    """Trainer takes only a folder that has DeepSpeed's own checkpoint."""
    folder, engine = Path(checkpoint_path), deepspeed_engine
    trainer = next((each for each in _trainers if each.model_wrapped is engine), None)
    if not trainer or not _is_restorable(engine):
        return call()
    from ds_peft_patch.checkpoints.into_shards import Restoration

    restoration, read = Restoration(engine), list[Checkpoint]()
    if any(restoration.agree(lambda: any(folder.glob("global_step*")))):
        return call()

    def prepare() -> None:
        read.append(checkpoint := trainer_files.read(folder, trainer.model))
        names = [restoration.names[weight.param] for weight in restoration.trained]
        trainer_files.add_optimizer(checkpoint, _groupings(trainer, restoration.members, names), restoration.shapes)
        _keep_if_complete(checkpoint, trainer, names)
        restoration.check(checkpoint)

    restoration.agree(prepare)
    if not (checkpoint := read[0]).values:
        trainer._load_from_checkpoint(checkpoint_path)
    with restoration.writing():
        restoration.apply(checkpoint)
    engine.global_steps = checkpoint.steps
    engine.global_samples = checkpoint.steps * (checkpoint.batch or engine.train_batch_size())
    if checkpoint.groups and engine.lr_scheduler is not None:
        optimizers.restore_scheduler(engine.lr_scheduler, checkpoint)
    if not engine.global_rank:
        checkpoint.warn_of_batch(engine.train_batch_size())
    return None


@TRAINER_CHECKPOINTS.wraps(f"{_TRAINER}._load_scaler", optional=True)
def _load_scaler(call: Call[None], trainer: Trainer, /) -> None:
    """A run without DeepSpeed has saved accelerate's loss scaler, and an engine has its own."""
    if not _is_restorable(trainer.model_wrapped):
        call()


def _is_restorable(engine: DeepSpeedEngine) -> bool:
    if not CHECKPOINTS.on or not hasattr(type(engine), "load_checkpoint"):
        return False
    from ds_peft_patch.checkpoints.into_shards import can_restore

    return can_restore(engine)


def _groupings(trainer: Trainer, members: list[list[str]], trained: list[str]) -> list[list[list[str]]]:
    """The engine's own groups, and Trainer's usual ones, which an optimizer from the DeepSpeed config does not have."""
    decaying = set(map(bare, trainer.get_decay_parameter_names(trainer.model)))
    names = [name for name in tensors_of(trainer.model) if name in set(trained)]
    return [members, [[name for name in names if name in decaying], [name for name in names if name not in decaying]]]


def _keep_if_complete(checkpoint: Checkpoint, trainer: Trainer, trained: list[str]) -> None:
    """Where a tuner or a subclass of Trainer saves weights under names of its own, it must load them too."""
    from transformers import Trainer as Base

    tensors, configs = tensors_of(trainer.model), getattr(trainer.model, "peft_config", {}).values()
    saved = {tensors.get(name) for name in checkpoint.values}
    lacking = [name for name in trained if tensors[name] not in saved]
    unknown = [name for name in checkpoint.values if name not in tensors]
    has_own_names = any(config.peft_type != "LORA" for config in configs)
    if (lacking or unknown) and (
        has_own_names or type(trainer)._load_from_checkpoint is not Base._load_from_checkpoint
    ):
        checkpoint.values = {}
    elif not checkpoint.values:
        raise CheckpointError(f"{checkpoint.path} has neither a model, nor an adapter, nor DeepSpeed's files.")
    elif lacking:
        raise checkpoint.of_another("model", f"{some(lacking)} is trained here, and is not in it")
    elif unknown:
        warn_once(f"{checkpoint.path} has {some(unknown)}, which this model does not.")


# Under ZeRO-3 and without DeepSpeed


@TRAINER_CHECKPOINTS.wraps(f"{_TRAINER}._load_optimizer_and_scheduler")
def _load_optimizer(call: Call[None], trainer: Trainer, /, checkpoint: str | None) -> None:
    """Without DeepSpeed, Trainer would start both afresh. Under it, it insists on a scheduler's file that fits."""
    if checkpoint is None:
        return call()
    folder, engine = Path(checkpoint), trainer.model_wrapped
    if files := _zero3_files(trainer, folder):
        return _resume_without_deepspeed(trainer, folder, files)
    if not _is_restorable(engine):
        return call()
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    saved = Checkpoint(folder, scheduler=trainer_files.scheduler_in(folder))
    if scheduler is not engine.lr_scheduler and (saved.scheduler or any(folder.glob("global_step*"))):
        saved.steps = trainer_files.steps_in(folder)
        optimizers.restore_scheduler(scheduler, saved)
    return None


# Without DeepSpeed


@TRAINER_CHECKPOINTS.wraps(f"{_TRAINER}._load_from_checkpoint")
def _load_model(call: Call[None], trainer: Trainer, /, resume_from_checkpoint: str) -> None:
    """A ZeRO-3 run may have saved no model beside its shards, or an empty one."""
    folder, model = Path(resume_from_checkpoint), call.get("model") or trainer.model
    if not (files := _zero3_files(trainer, folder)):
        return call()
    into_whole.check_model(checkpoint := files.read(), model)
    whole = whole_files.of_model(folder) or whole_files.of_adapters(folder, model)
    usable = {name: value for name, value in whole.items() if value.shape.numel()}
    # Trainer cannot load the adapter of a model that is no PeftModel.
    if whole and len(usable) == len(whole) and not vars(model).get("_hf_peft_config_loaded"):
        return call()
    checkpoint.require_trained((), checkpoint.states, tensors_of(model))
    checkpoint.values = usable | {name: Stored.of(value) for name, value in files.buffers().items()} | checkpoint.values
    into_whole.check_model(checkpoint, model)
    return into_whole.restore_model(checkpoint, model)


def _zero3_files(trainer: Trainer, folder: Path) -> ZeroFiles | None:
    """For a job that partitions nothing."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or (folder / "optimizer.pt").exists():
        return None
    if not (step := trainer_files.zero3_step(folder)):
        return None
    if not any(step.glob("*_optim_states.pt")):
        warn_once(f"the optimizer's files have been removed from {step}, so it starts afresh.")
        return None
    (files := ZeroFiles(step)).check()
    return files


def _resume_without_deepspeed(trainer: Trainer, folder: Path, files: ZeroFiles) -> None:
    """The masters have more digits than the weights that Trainer has loaded."""
    checkpoint, model, args = files.read(), trainer.model, trainer.args
    checkpoint.values = {name: checkpoint.values[name] for name in checkpoint.states}
    checkpoint.scheduler = trainer_files.scheduler_in(folder) or copy.deepcopy(checkpoint.scheduler)
    optimizer = trainer.optimizer
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    into_whole.check_model(checkpoint, model)
    into_whole.check_optimizer(checkpoint, model, optimizer)
    into_whole.restore_model(checkpoint, model)
    into_whole.restore_optimizer(checkpoint, model, optimizer)
    optimizers.restore_scheduler(getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler), checkpoint)
    if checkpoint.scaler and (scaler := trainer.accelerator.scaler):
        scaler.load_state_dict(scaler.state_dict() | {"scale": float(checkpoint.scaler["cur_scale"])})
    if not args.process_index:
        checkpoint.warn_of_batch(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)
