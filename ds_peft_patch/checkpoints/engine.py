"""An engine's methods for checkpoints. Each of DeepSpeed's is wrapped here, once."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ds_peft_patch.checkpoints import alone, optimizers, pickles, whole_files, zero_files
from ds_peft_patch.checkpoints.contents import Checkpoint, Stored, bare, some, tensors_of
from ds_peft_patch.checkpoints.into_shards import WHAT, Restoration, can_restore
from ds_peft_patch.errors import CheckpointError, warn_once
from ds_peft_patch.patches import CHECKPOINTS, CORE
from ds_peft_patch.step import freezing
from ds_peft_patch.step.engine import engine_behind
from ds_peft_patch.step.updates import updates_of
from ds_peft_patch.upstream import ENGINE, OPTIMIZER, DeepSpeedEngine, Optimizer
from ds_peft_patch.weights import State, Weight, placeholders, transfer, weight_of, weights_in, write
from ds_peft_patch.wrapping import Call, T, replaced

Loaded = tuple[str | None, dict[str, Any] | None]  # the file's path, and the script's own state
_WHOLE_FILE = "mp_rank_00_model_states.pt"  # of ZeRO stages 0 to 2


@CORE.wraps(f"{ENGINE}.save_checkpoint")
def _save(call: Call[bool], deepspeed: DeepSpeedEngine, /, client_state: object) -> bool:
    """On one rank alone, DeepSpeed's saves hang."""
    may_be_alone = CHECKPOINTS.on and can_restore(deepspeed) and alone.can_be_sent(client_state)
    return call() if _all_save(deepspeed, optional=may_be_alone) else alone.save(call, deepspeed)


@CORE.wraps(f"{ENGINE}._zero3_consolidated_16bit_state_dict")
def _consolidate(call: Call[T], deepspeed: DeepSpeedEngine, /) -> T:
    _all_save(deepspeed, optional=False)
    return call()


def _all_save(deepspeed: DeepSpeedEngine, *, optional: bool) -> bool:
    channels = transfer.by_channel(weights_in(deepspeed.module))
    return all(channel.write(alone.WHAT, "save", optional=optional).agreed for channel in channels)


@CORE.wraps(f"{ENGINE}.module_state_dict")
def _on_placeholders(call: Call[T], deepspeed: DeepSpeedEngine, /, **changes: object) -> T:
    """DeepSpeed's checkpoints hold placeholders on purpose, also where a model has a `state_dict` of its own."""
    with placeholders(weights) if (weights := weights_in(deepspeed.module)) else nullcontext():
        return call(**changes)


@CORE.wraps(f"{OPTIMIZER}._rigid_state_dict")
def _save_optimizer(call: Call[dict[str, Any]], optimizer: Optimizer, /) -> dict[str, Any]:
    """What flat buffers cannot say goes under a key that DeepSpeed ignores."""
    return call() | updates_of(optimizer).state_dict()


@CORE.wraps(f"{OPTIMIZER}._rigid_load_state_dict")
def _load_optimizer(
    call: Call[None], optimizer: Optimizer, /, state_dict: dict[str, Any], load_optimizer_states: bool
) -> None:
    call()
    if load_optimizer_states:
        updates_of(optimizer).load_state_dict(state_dict)


@CORE.wraps(f"{ENGINE}.load_module_state_dict")
def _load_module(call: Call[T], deepspeed: DeepSpeedEngine, /, checkpoint: dict[str, Any]) -> T:
    """It may have whole weights. And the run that saved it may have unfrozen weights that are frozen now."""
    engine, state = engine_behind(deepspeed), checkpoint.get("module")
    whole = _whole_weights(deepspeed.module, state) if CHECKPOINTS.on and not call.get("fetch_z3_params") else {}
    if whole and call.get("custom_load_fn"):
        return call()
    with freezing.as_in_checkpoint(engine, checkpoint) if engine and engine.gradients else nullcontext():
        if not whole:
            return _on_placeholders(call, deepspeed)
        rest = copy.copy(checkpoint["module"])
        rest.update({key: w.data if w.is_whole else w.data.new_empty(0) for key, w in whole.items()})
        result = _on_placeholders(call, deepspeed, checkpoint=checkpoint | {"module": rest})
    for key, weight in whole.items():
        write.assign({weight: checkpoint["module"][key]}, f"loading {key}")
    return result


def _whole_weights(model: nn.Module, state: object) -> dict[str, Weight]:
    """By key. Those that the script has gathered itself take whole values without us."""
    params, found = dict(model.named_parameters(remove_duplicate=False)), {}
    for key, value in state.items() if isinstance(state, dict) else ():
        weight = weight_of(params.get(key))
        if weight and weight.state is not State.OPEN and isinstance(value, Tensor) and value.numel():
            if value.shape != weight.shape:
                raise CheckpointError(
                    f"{key} has shape {tuple(value.shape)} in the state dict, and {tuple(weight.shape)} in the model."
                )
            found[key] = weight
    return found


@CORE.wraps(f"{ENGINE}.load_checkpoint")
def _load(call: Call[Loaded], deepspeed: DeepSpeedEngine, /, load_dir: str, tag: object) -> Loaded:
    if CHECKPOINTS.on and can_restore(deepspeed) and (load := _Load(call, deepspeed)).prepare(Path(load_dir), tag):
        return load.run()
    with write.by_deepspeed(weights_in(deepspeed.module), WHAT):
        return call()


class _Load:
    """One call of `load_checkpoint`. DeepSpeed reads the buffers and counters, and we the weights and their state."""

    def __init__(self, call: Call[Loaded], deepspeed: DeepSpeedEngine) -> None:
        self._call, self._deepspeed, self._restoration = call, deepspeed, Restoration(deepspeed)
        self._module_only = call.get("load_module_only")
        self._with_optimizer = call.get("load_optimizer_states") and not self._module_only and self._restoration.trained
        self._from_adapter: dict[str, Stored] = {}

    def prepare(self, folder: Path, tag: object) -> bool:
        """Returns False if there is no checkpoint, or one that only DeepSpeed can read."""
        stamps, adapters = zip(*self._restoration.agree(lambda: self._open(folder, tag)), strict=True)
        if any(stamp != stamps[0] for stamp in stamps):
            raise CheckpointError(
                f"the ranks do not find the same save in {folder}: files are missing on a node, or are from another "
                "save.\nNothing was loaded."
            )
        if all(names == adapters[0] for names in adapters):
            if stamps[0]:
                self._checkpoint.values |= self._from_adapter
        else:
            warn_once(f"not every node has the adapter's file in {folder}, so the frozen weights in it are not loaded.")
        return bool(stamps[0])

    def run(self) -> Loaded:
        deepspeed, checkpoint, get = self._deepspeed, self._checkpoint, self._call.get
        with self._restoration.writing():
            with (
                replaced(deepspeed, "_get_all_ckpt_names", lambda *_: [str(self._path)]),
                replaced(deepspeed, "checkpoint_engine", SimpleNamespace(load=lambda *_, **__: self._content)),
                replaced(deepspeed.optimizer, "refresh_fp32_params", bool),
            ):
                # Told to load no optimizer state, older releases would put the whole model into memory here.
                path, own = deepspeed._load_checkpoint(
                    str(checkpoint.path.parent),
                    checkpoint.path.name,
                    load_module_strict=get("load_module_strict"),
                    load_lr_scheduler_states=False,
                    load_module_only=self._module_only,
                    custom_load_fn=get("custom_load_fn"),
                )
            self._restoration.apply(checkpoint)
        if get("load_lr_scheduler_states"):
            own.pop("lr_scheduler", None)
            if deepspeed.lr_scheduler is not None and not self._module_only:
                optimizers.restore_scheduler(deepspeed.lr_scheduler, checkpoint)
        if self._with_optimizer and not deepspeed.global_rank:
            checkpoint.warn_of_batch(deepspeed.train_batch_size())
        return path, own

    def _open(self, folder: Path, tag: object) -> tuple[list[int], list[str]]:
        """Returns what must be equal on all ranks: the save's stamp, and the weights to take from an adapter's file."""
        if (tag := zero_files.latest_in(folder) if tag is None else tag) is None:
            return [], []
        if not (step := folder / str(tag)).is_dir():
            raise CheckpointError(f"{step} is missing.")
        if not zero_files.is_zero3(step) and any(step.glob("*_mp_rank_01_*")):
            return [], []
        stamp = self._open_whole(step) if (step / _WHOLE_FILE).is_file() else self._open_zero3(step)
        checkpoint, restoration = self._checkpoint, self._restoration
        if not self._with_optimizer:
            checkpoint.groups = []
        restoration.check(checkpoint)
        known = {restoration.tensors.get(name) for name in checkpoint.values}
        params = {name: tensor for name, tensor in restoration.tensors.items() if isinstance(tensor, nn.Parameter)}
        lacking = {name for name, param in params.items() if param not in known}
        if checkpoint.values and lacking:
            saved = whole_files.of_adapters(folder, self._deepspeed.module)
            self._from_adapter = {name: saved[name] for name in lacking & saved.keys() if saved[name].shape.numel()}
            restoration.check(Checkpoint(folder, self._from_adapter))
        return stamp, sorted(self._from_adapter)

    def _open_zero3(self, step: Path) -> list[int]:
        restoration, channel = self._restoration, self._restoration.channel
        files = zero_files.ZeroFiles(step, channel.rank, trusted=True)
        files.check(channel.rank, channel.size)
        ours = {restoration.names[weight.param]: weight.shape for weight in restoration.trained}
        theirs = {bare(name): shape for group in files.groups for name, shape in group.items()}
        renamed = _renamed(theirs, ours, self._deepspeed.module)
        checkpoint = self._checkpoint = files.read(renamed)
        if files.ranks != channel.size:
            checkpoint.flat_states = {}
        if checkpoint.values and checkpoint.values.keys().isdisjoint(restoration.tensors):
            raise checkpoint.of_another("model", f"it has {some(list(checkpoint.values))}, which this model does not")
        without = {"frozen_param_fragments": None} | ({} if self._with_optimizer else {"param_shapes": None})
        self._path, self._content = files.model_path(files.own), copy.deepcopy(files.model(files.own) | without)
        checkpoint.scheduler = self._content["lr_scheduler"]
        return files.stamp()

    def _open_whole(self, step: Path) -> list[int]:
        if self._with_optimizer:
            raise CheckpointError(
                f"{step} was not saved under ZeRO-3, and its optimizer's state is laid out otherwise. Pass "
                "load_module_only=True or load_optimizer_states=False to load its weights."
            )
        self._path = step / _WHOLE_FILE
        content = pickles.load(self._path, trusted=True)
        state, content = content["module"], copy.deepcopy(content | {"module": None, "frozen_param_fragments": None})
        self._content = content | {"module": state, "param_shapes": None}
        self._checkpoint = Checkpoint(step, scheduler=content["lr_scheduler"], steps=content["global_steps"])
        _whole_weights(self._deepspeed.module, state)  # It raises for another shape.
        return [content["global_steps"]]


def _renamed(theirs: dict[str, Any], ours: dict[str, Any], model: nn.Module) -> dict[str, str]:
    """DeepSpeed pairs trained weights by their order, so a run goes on when a library has renamed a module.

    It is no renaming if the saved name leads to another module of this model, as `q_proj` for `k_proj` does.
    """
    if theirs.keys() == ours.keys() or list(theirs.values()) != list(ours.values()):
        return {}
    paths = {name.rsplit(".", cut)[0] for name in tensors_of(model) for cut in range(name.count(".") + 1)}
    pairs = {old: new for old, new in zip(theirs, ours, strict=True) if old != new}
    for old, new in pairs.items():
        parts, others = old.split("."), new.split(".")
        fork = next((n for n, (part, other) in enumerate(zip(parts, others, strict=False)) if part != other), 0)
        if ".".join(parts[: fork + 1]) in paths:
            return {}
    old, new = next(iter(pairs.items()))
    warn_once(f"the checkpoint's weights have other names, and are paired by their order: {old} is loaded as {new}.")
    return pairs
