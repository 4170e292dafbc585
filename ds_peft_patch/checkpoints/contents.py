"""What a checkpoint holds, by the name of each weight and apart from how its files are laid out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import CheckpointError, warn_once

State = dict[str, Any]  # an optimizer's, for one tensor
Span = tuple[int, int]  # of a flattened tensor


@dataclass
class Stored:
    """A tensor in files: flattened, and cut into `count` parts of equal length. Only what is asked for is read."""

    shape: torch.Size
    count: int
    part: Callable[[int], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Stored:
        return cls(tensor.shape, 1, lambda _: tensor.detach().reshape(-1))

    def views(self, span: Span) -> list[Tensor]:
        (start, stop), width = span, -(-self.shape.numel() // self.count)
        numbers = range(start // width, -(-stop // width)) if start < stop else ()
        return [self.part(number)[max(start - number * width, 0) : stop - number * width] for number in numbers]

    def read_into(self, flat: Tensor, span: Span) -> None:
        """Fill the start of `flat`."""
        for view in self.views(span):
            flat[: len(view)].copy_(view)
            flat = flat[len(view) :]

    def whole(self) -> Tensor:
        """A copy, which outlives the files."""
        return torch.cat(self.views((0, self.shape.numel())) or [self.part(0)[:0]]).view(self.shape)


@dataclass
class Checkpoint:
    path: Path
    values: dict[str, Stored] = field(default_factory=dict)  # for a trained weight, the optimizer's master
    # For each trained weight. A tensor with a value for each of the weight's is Stored.
    states: dict[str, State] = field(default_factory=dict)
    groups: list[State] = field(default_factory=list)  # the optimizer's settings, with names for "params"
    has_whole_states: bool = True  # False if the optimizer saw flat shards of many weights
    flat_states: dict[tuple[str, ...], State] = field(default_factory=dict)  # this rank's for those, as they are
    scheduler: State | None = None
    scaler: State = field(default_factory=dict)  # the attributes of DeepSpeed's dynamic loss scaler
    steps: int = 0
    batch: int = 0  # examples in a step, on all ranks together. 0 if that is not known

    def require_shapes(self, shapes: Mapping[str, torch.Size]) -> None:
        if odd := [name for name, value in self.values.items() if shapes.get(name, value.shape) != value.shape]:
            raise self.of_another(
                "model",
                f"{some(odd)} has shape {tuple(self.values[odd[0]].shape)} in it, and {tuple(shapes[odd[0]])} here",
            )

    def require_trained(self, trained: Collection[str], trainable: Collection[str], names: Collection[str]) -> None:
        """The optimizer here steps `trained` and could step `trainable`, of a model with these `names`."""
        if unknown := [name for name in self.states if name not in names]:
            raise self.of_another("model", f"it has {some(unknown)}, which this model does not")
        if lacking := [name for name in trained if name not in self.states]:
            kind = "optimizer" if lacking[0] in self.values else "model"
            raise self.of_another(kind, f"{some(lacking)} is trained here, and was not in it")
        if extra := [name for name, state in self.states.items() if state and name not in trainable]:
            raise self.of_another("optimizer", f"{some(extra)} was trained in it, and is not here")

    def of_another(self, kind: str, evidence: str) -> CheckpointError:
        return CheckpointError(f"{self.path} belongs to another {kind}: {evidence}.")

    def warn_of_batch(self, batch: int) -> None:
        if self.batch not in (0, batch):
            warn_once(
                f"the global batch was {self.batch} examples when the checkpoint was saved, and is {batch} now. To "
                "keep it, change the gradient accumulation steps or the batch size of a rank."
            )


def some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def bare(name: str) -> str:
    """Without what `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight is there under each of its names."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {bare(name): tensor for name, tensor in named}


def stored_state(state: State, shape: torch.Size) -> State:
    """From the state that an optimizer has for a whole weight."""
    return {
        key: Stored.of(value) if key != "step" and isinstance(value, Tensor) and value.shape == shape else value
        for key, value in state.items()
    }


def whole_state(state: State) -> State:
    """The reverse of `stored_state`, as copies."""
    copies = {key: value.clone() for key, value in state.items() if isinstance(value, Tensor)}
    return state | copies | {key: value.whole() for key, value in state.items() if isinstance(value, Stored)}
