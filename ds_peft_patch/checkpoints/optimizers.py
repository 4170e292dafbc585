"""Giving an optimizer and a scheduler what another has saved, which may have had other groups or been another build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ds_peft_patch.checkpoints.contents import Checkpoint, State
from ds_peft_patch.errors import CheckpointError
from ds_peft_patch.upstream import ADAMS, is_one_of

# No file names its optimizer, but these settings tell the algorithms apart in every release.
_TELLING = frozenset(
    (
        "betas",
        "eps",
        "momentum",
        "alpha",
        "rho",
        "etas",
        "lambd",
        "lr_decay",
        "momentum_decay",
        "decay_rate",
        "ns_steps",
    )
)
# These say how a step is computed, and where.
_OWN = ("params", "param_names", "fused", "foreach", "capturable", "differentiable", "decoupled_weight_decay")
_MOMENTS = {"exp_avg", "exp_avg_sq"}


def require_alike(checkpoint: Checkpoint, optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer).__name__
    ours, theirs = (_TELLING & set().union(*groups) for groups in (optimizer.param_groups, checkpoint.groups))
    if ours != theirs:
        settings = [", ".join(sorted(each)) or "none of those" for each in (theirs, ours)]
        raise checkpoint.of_another("optimizer", f"its settings have {settings[0]}, and {kind} has {settings[1]}")
    for state in checkpoint.states.values() if is_one_of(optimizer, ADAMS) else ():
        if state and not state.keys() >= _MOMENTS:
            raise checkpoint.of_another("optimizer", f"its state has {', '.join(state)}, and not {kind}'s two moments")


def require_elementwise(checkpoint: Checkpoint, name: str) -> None:
    """For a weight whose state is to be cut otherwise than it was saved."""
    for key, value in checkpoint.states[name].items():
        if isinstance(value, dict | list | tuple) or (isinstance(value, torch.Tensor) and value.numel() > 1):
            raise CheckpointError(
                f"the optimizer's state in {checkpoint.path} cannot be partitioned in another way, as its {key} does "
                "not have a value for each of a weight's. That is so with 8-bit optimizers. Resume as the run was "
                "saved, or load only the weights."
            )


def settings_for(checkpoint: Checkpoint, groups: Sequence[State], members: Sequence[Sequence[str]]) -> list[State]:
    """Our `groups` with the saved settings. DeepSpeed drops an empty group, and its own optimizers have only one."""
    result = []
    for number, (group, names) in enumerate(zip(groups, members, strict=True)):
        trained = {name for name in names if name in checkpoint.states}
        saved = next((each for each in checkpoint.groups if trained.intersection(each["params"])), checkpoint.groups[0])
        if len(groups) == len(checkpoint.groups):
            saved = checkpoint.groups[number]
        elif trained != set(saved["params"]):
            saved = {key: saved[key] for key in saved.keys() & {"lr", "initial_lr", "step"}}
        result.append(group | {key: _copy(value) for key, value in saved.items() if key not in _OWN})
    return result


def for_optimizer(state: State, optimizer: torch.optim.Optimizer) -> State:
    """torch's Adam counts in a tensor, which it makes from a number as it loads. DeepSpeed's take only the number."""
    return state | {"step": int(state["step"])} if "step" in state and is_one_of(optimizer, ADAMS) else state


def restore_scheduler(scheduler: Any, checkpoint: Checkpoint) -> None:
    """One of another kind than was saved, as DeepSpeed's are to torch's, is brought to the same step."""
    ours, saved = scheduler.state_dict(), checkpoint.scheduler
    counts = {"last_epoch", "last_batch_iteration"}
    if saved is None or counts & saved.keys() != counts & ours.keys():
        made = ours.get("last_epoch", ours.get("last_batch_iteration", -1) + 1)
        for _ in range(made, checkpoint.steps):
            scheduler.step()
    elif len(ours.get("base_lrs", ())) == len(saved.get("base_lrs", ())):
        scheduler.load_state_dict(saved)
    else:  # Its lists have an item for each group.
        scheduler.load_state_dict(saved | {key: value for key, value in ours.items() if isinstance(value, list)})


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value
