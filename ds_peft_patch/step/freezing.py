"""`requires_grad` that changes during a run. DeepSpeed decides once what it trains, and steps all of that together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError, warn_once
from ds_peft_patch.patches import REQUIRES_GRAD
from ds_peft_patch.upstream import DeepSpeedEngine, Optimizer
from ds_peft_patch.weights import Weight, placeholders, weights_among


class _Freezing:
    def __init__(self, left_out: list[nn.Parameter]) -> None:
        self.left_out = left_out  # in the user's optimizer, but frozen when the engine started
        self.frozen: set[Weight] | None = None  # trained, but frozen in every backward since the last step
        self.behind: set[Weight] = set()  # those that have sat out a step which the optimizer has counted
        self.saved: dict[Weight, dict[str | None, Tensor]] = {}


def start(optimizer: Optimizer, inner: torch.optim.Optimizer) -> None:
    left_out = [param for group in inner.param_groups for param in group["params"] if not param.requires_grad]
    optimizer._zero_patch_freezing = _Freezing(left_out)


def note_backward(deepspeed: DeepSpeedEngine) -> None:
    """What is trained may have changed since the last one."""
    if state := _state(deepspeed.optimizer):
        with placeholders():
            thawed = [param for param in state.left_out if param.requires_grad]
            trained = (param for group in deepspeed.optimizer.fp16_groups for param in group)
            frozen = set(weights_among(param for param in trained if not param.requires_grad))
        if thawed:
            raise UnsupportedError(
                f"{deepspeed.param_names.get(thawed[0], 'a parameter')} was frozen at deepspeed.initialize and now "
                "requires grad, but DeepSpeed has dropped it from the optimizer.\nLeave it trainable until the engine "
                "has started, and freeze it then. Or start a new engine."
            )
        if late := sorted(state.behind - frozen, key=lambda weight: weight.id):
            raise UnsupportedError(
                f"{deepspeed.param_names.get(late[0].param, 'a parameter')} has been frozen for some steps and now "
                "requires grad again. The optimizer counts its steps, and under DeepSpeed all parameters share one "
                "count.\nStart a new engine whenever you unfreeze."
            )
        state.frozen = frozen if state.frozen is None else state.frozen & frozen


@contextmanager
def in_step(optimizer: Optimizer) -> Iterator[None]:
    try:
        yield
    finally:
        if state := _state(optimizer):
            state.frozen = None


def save(optimizer: Optimizer, group: int) -> None:
    """torch skips a parameter without a gradient. Here it has zeros, so weight decay and momentum would move it."""
    if (state := _state(optimizer)) and state.frozen:
        mine = [weight for weight in weights_among(optimizer.fp16_groups[group]) if weight in state.frozen]
        if odd := [weight.format.value for weight in mine if not weight.is_plain]:
            return warn_once(f"weights that are {odd[0]} were frozen during the run, and may still move.")
        state.saved = {w: {key: part.clone() for key, part in _parts(optimizer, w).items()} for w in mine}
    return None


def restore(optimizer: Optimizer, group: int) -> None:
    if (state := _state(optimizer)) and state.saved:
        saved, state.saved = state.saved, {}
        for weight, before in saved.items():
            for key, part in _parts(optimizer, weight).items():
                part.copy_(before[key]) if key in before else part.zero_()
            weight.padded_shard.copy_(before[None])
        if "step" in optimizer.optimizer.state.get(optimizer.fp32_partitioned_groups_flat[group], ()):
            state.behind.update(saved)


def _parts(optimizer: Optimizer, weight: Weight) -> dict[str | None, Tensor]:
    """Its slice of the master, under None, and of each of the optimizer's buffers."""
    group, offset, length = optimizer.grad_position[optimizer.get_param_id(weight.param)]
    master = optimizer.fp32_partitioned_groups_flat[group]
    flats = {None: master, **optimizer.optimizer.state.get(master, {})}
    alike = {key: flat for key, flat in flats.items() if isinstance(flat, Tensor) and flat.shape == master.shape}
    return {key: flat.detach().narrow(0, offset, length) for key, flat in alike.items()}


def _state(optimizer: object) -> _Freezing | None:
    return getattr(optimizer, "_zero_patch_freezing", None) if REQUIRES_GRAD.on else None
