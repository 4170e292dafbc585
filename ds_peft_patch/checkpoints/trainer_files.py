"""Reading a folder that transformers' Trainer wrote, with or without DeepSpeed."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from ds_peft_patch.checkpoints import pickles, whole_files, zero_files
from ds_peft_patch.checkpoints.contents import Checkpoint, State, stored_state
from ds_peft_patch.errors import CheckpointError


def zero3_step(folder: Path) -> Path | None:
    """A run that was killed while it saved has no `latest`."""
    tag = zero_files.latest_in(folder)
    step = folder / tag if tag else next(iter(sorted(folder.glob("global_step*"))), None)
    return step if step and zero_files.is_zero3(step) else None


def read(folder: Path, model: nn.Module) -> Checkpoint:
    """All but the optimizer's part, which has no names."""
    found = Checkpoint(folder, whole_files.of_model(folder) or whole_files.of_adapters(folder, model))
    found.scheduler, found.steps = scheduler_in(folder), steps_in(folder)
    if (path := folder / "scaler.pt").is_file():
        found.scaler = {"cur_scale": pickles.load(path)["scale"]}
    with contextlib.suppress(CheckpointError, AttributeError):  # It serves only for a warning.
        args = pickles.load(folder / "training_args.bin")
        ranks = max(args.distributed_state.num_processes, args._n_gpu)
        found.batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks
    return found


def scheduler_in(folder: Path) -> State | None:
    return pickles.load(path) if (path := folder / "scheduler.pt").is_file() else None


def steps_in(folder: Path) -> int:
    try:
        return json.loads((path := folder / "trainer_state.json").read_bytes())["global_step"]
    except (OSError, ValueError, KeyError) as error:
        raise pickles.damaged(path, error) from error


def add_optimizer(
    found: Checkpoint, groupings: Iterable[Sequence[Sequence[str]]], shapes: Mapping[str, torch.Size]
) -> None:
    """The file numbers the weights, group by group. `groupings` are the ways in which its run may have grouped them."""
    if not (path := found.path / "optimizer.pt").is_file():
        if found.scheduler:
            raise CheckpointError(f"{path} is missing.")
        return
    saved = pickles.load(path)
    sizes = [len(group["params"]) for group in saved["param_groups"] if group["params"]]
    grouping = next((each for each in groupings if [len(names) for names in each if names] == sizes), None)
    if grouping is None:
        raise found.of_another("model or optimizer", f"its groups have {sizes} weights, and those here do not")
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    names = dict(zip(numbers, itertools.chain(*grouping), strict=True))
    found.groups = [group | {"params": [names[n] for n in group["params"]]} for group in saved["param_groups"]]
    found.states = {name: stored_state(saved["state"].get(number, {}), shapes[name]) for number, name in names.items()}
