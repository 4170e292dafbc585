"""Reading a ZeRO-3 checkpoint. Each rank that wrote it has left two files.

The *model file* has the names and shapes, the buffers, the counters, and the rank's shard of each frozen weight unless
those were left out. The *optimizer file* has a flat master for each group of trained weights, with the optimizer's
state for it. DeepSpeed's own reader drops that state, and reads all ranks' frozen shards into memory.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_peft_patch.checkpoints import pickles
from ds_peft_patch.checkpoints.contents import Checkpoint, State, Stored, bare, stored_state
from ds_peft_patch.errors import CheckpointError
from ds_peft_patch.upstream import CHECKPOINT_KEY

_MODEL_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt")
_INNER, _MASTERS = "optimizer_state_dict", "fp32_flat_groups"


def latest_in(folder: Path) -> str | None:
    """The name of the step's folder."""
    if not (path := folder / "latest").is_file():
        return None
    if not (tag := path.read_text("utf-8-sig", "replace").strip()).isprintable() or "\ufffd" in tag or not tag:
        raise CheckpointError(
            f"{path} is cut off or damaged: it should hold the name of a folder, such as global_step5."
        )
    return tag


def is_zero3(step: Path) -> bool:
    """Whether ZeRO-3 alone wrote this folder. With model parallelism, a weight has further slices."""
    return any(step.glob("zero_pp_rank_*_model_states.pt")) and not any(step.glob("*_mp_rank_01_*"))


class ZeroFiles:
    """A file is opened when it is first needed, as a node may have only its own ranks'."""

    def __init__(self, step: Path, rank: int = 0, *, trusted: bool = False) -> None:
        self.step, self._trusted = step, trusted
        self._opened: dict[Path, Any] = {}
        first = min(
            (int(match[1]) for path in step.iterdir() if (match := _MODEL_FILE.fullmatch(path.name))), default=0
        )
        self._first = self._open(self.model_path(first), "dp_world_size")
        self.ranks: int = self._first["dp_world_size"]
        self.own = rank % self.ranks
        self.groups: list[dict[str, torch.Size]] = self._first["param_shapes"] or []
        self._optimizers: dict[int, State] = {}

    def model_path(self, rank: int) -> Path:
        return self.step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"

    def model(self, rank: int) -> dict[str, Any]:
        content = self._open(path := self.model_path(rank), "dp_world_size")
        if any(content[key] != self._first[key] for key in ("dp_world_size", "global_steps")):
            raise CheckpointError(f"{path} is from another save than the files beside it.")
        return content

    def optimizer(self, rank: int) -> State:
        if rank not in self._optimizers:
            name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            found = [path for path in (self.step / name, self.step / f"bf16_{name}") if path.exists()]
            path = max(found, key=lambda path: path.stat().st_mtime, default=self.step / name)
            content = self._open(path, _INNER)[_INNER]
            sizes = [sum(map(self._width, group.values())) for group in self.groups]
            if not any(master.numel() for master in content[_MASTERS]):
                raise CheckpointError(f"{path} has no weights: they were on NVMe, and load only with the same offload.")
            others = map(_counts, list(self._optimizers.values())[:1])
            if [master.numel() for master in content[_MASTERS]] != sizes or any(c != _counts(content) for c in others):
                raise CheckpointError(f"{path} is from another save than the files beside it.")
            self._optimizers[rank] = content
        return self._optimizers[rank]

    def check(self, first: int = 0, stride: int = 1) -> None:
        """Open the files of these ranks."""
        for rank in range(first, self.ranks, stride):
            self.model(rank)
            if self.groups:
                self.optimizer(rank)

    def stamp(self) -> list[int]:
        """What is equal for all ranks that read the same save."""
        return [self.ranks, self._first["global_steps"], *(_counts(self.optimizer(self.own)) if self.groups else ())]

    def read(self, renamed: Mapping[str, str] = {}) -> Checkpoint:
        model = self.model(self.own)
        found = Checkpoint(self.step, scheduler=model["lr_scheduler"], steps=model["global_steps"], batch=self._batch())
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            count = self.ranks if model["frozen_param_fragments"][name].numel() == self._width(shape) else 1
            found.values[bare(name)] = Stored(shape, count, functools.partial(self._fragment, name))
        if self.groups:
            self._add_trained(found, lambda name: renamed.get(bare(name), bare(name)))
        return found

    def buffers(self) -> dict[str, Tensor]:
        model = self.model(self.own)
        return {bare(name): model["module"][name] for name in model["buffer_names"] if name in model["module"]}

    def ties(self) -> dict[str, str]:
        """The further names of tied weights, each with the name under which that weight is stored."""
        return {bare(name): bare(first) for name, first in (self.model(0)["shared_params"] or {}).items()}

    def _add_trained(self, found: Checkpoint, rename: Callable[[str], str]) -> None:
        own = self.optimizer(self.own)
        ours, flats = own.get(CHECKPOINT_KEY, {}), own[_INNER]["state"]
        whole, missed = ours.get("whole_state"), ours.get("missed_steps", {})
        names = [tuple(map(rename, group)) for group in self.groups]
        for index, (group, name, shape, place) in enumerate(self._places()):
            stored = functools.partial(self._stored, group, shape, place)
            found.values[name := rename(name)], flat = stored(None), flats.get(group, {})
            if whole or not flat or missed.get(index, 0) is None:
                found.states[name] = stored_state(whole[index], shape) if whole else {}
                continue
            size = own[_MASTERS][group].shape
            cut = {key: stored(key) for key, value in flat.items() if isinstance(value, Tensor) and value.shape == size}
            count = {"step": flat["step"] - missed.get(index, 0)} if "step" in flat else {}
            found.states[name] = flat | cut | count
        for settings in own[_INNER]["param_groups"]:
            found.groups.append(settings | {"params": [name for group in settings["params"] for name in names[group]]})
        found.has_whole_states = bool(whole)
        found.flat_states = {} if whole else {names[group]: flat for group, flat in flats.items()}
        found.scaler = dict(vars(own["loss_scaler"])) if own["dynamic_loss_scale"] else {}

    def _places(self) -> Iterator[tuple[int, str, torch.Size, slice]]:
        for group, shapes in enumerate(self.groups):
            start = 0
            for name, shape in shapes.items():
                yield group, name, shape, slice(start, start := start + self._width(shape))

    def _stored(self, group: int, shape: torch.Size, place: slice, key: str | None) -> Stored:
        """A weight's master, or one of its states."""

        def part(rank: int) -> Tensor:
            content = self.optimizer(rank)
            return (content[_INNER]["state"][group][key] if key else content[_MASTERS][group]).detach()[place]

        return Stored(shape, self.ranks, part)

    def _fragment(self, name: str, rank: int) -> Tensor:
        return self.model(rank)["frozen_param_fragments"][name].detach().reshape(-1)

    def _width(self, shape: torch.Size) -> int:
        return -(-shape.numel() // self.ranks)

    def _batch(self) -> int:
        """The config is saved as it was given: it may be a file's name, and has any two of the three sizes."""
        model = self._first
        if not isinstance(config := model["ds_config"], dict):
            return model["global_samples"] // max(model["global_steps"], 1)
        micro, window = config.get("train_micro_batch_size_per_gpu", 0), config.get("gradient_accumulation_steps", 1)
        return config.get("train_batch_size") or micro * window * self.ranks

    def _open(self, path: Path, key: str) -> Any:
        if path not in self._opened:
            if not isinstance(content := pickles.load(path, trusted=self._trusted), dict) or key not in content:
                raise CheckpointError(f"{path} is not one of DeepSpeed's files: it has no {key}.")
            self._opened[path] = content
        return self._opened[path]


def _counts(optimizer: State) -> list[int]:
    return [int(state.get("step", 0)) for state in optimizer[_INNER]["state"].values()]
