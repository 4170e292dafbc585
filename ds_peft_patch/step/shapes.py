"""Optimizers whose update depends on a weight's shape or norm, such as Adafactor, Muon or LAMB.

DeepSpeed would give them flat shards of many weights. Here every rank steps whole weights, and keeps their state.
"""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from ds_peft_patch.errors import warn_once
from ds_peft_patch.patches import OPTIMIZER_SHAPES
from ds_peft_patch.step.updates import State, updates_of
from ds_peft_patch.upstream import Optimizer
from ds_peft_patch.weights import Weight, transfer

# By the module that defines the step: those that need no trial, or that must not have one.
_ELEMENTWISE = (
    *(
        f"torch.optim.{name}"
        for name in ("sgd", "adam", "adagrad", "adadelta", "asgd", "nadam", "radam", "rmsprop", "rprop")
    ),
    *(f"deepspeed.ops.{name}" for name in ("adam", "lion", "adagrad")),
    *("deepspeed.runtime", "bitsandbytes", "torchao"),
)
_TRIAL = [(6, 4), (3, 8)]


class WholeOptimizer:
    """The user's optimizer has a tensor for each weight, which has values only during a step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._tensors: dict[int, Tensor] = {}
        self._states: dict[int, State] = {}  # Not in the optimizer, whose state_dict() knows only the flat tensors.

    def update(self, weights: Sequence[Weight], master: Tensor, number: int, idle: Container[int]) -> None:
        """`master` is flat, and `number` is that of the weights' parameter group."""
        inner, widths = self._optimizer.optimizer, [weight.shard_numel for weight in weights]
        values, grads = (_whole(weights, flat) for flat in (master.detach(), master.grad))
        tensors = {}
        for weight, value, grad in zip(weights, values, grads, strict=True):
            if weight.id not in idle:
                tensor = tensors[weight] = self._tensors.setdefault(weight.id, value.new_empty(0).requires_grad_())
                tensor.data = value
                tensor.grad, inner.state[tensor] = grad, self._states.setdefault(weight.id, {})
        inner.param_groups[number]["params"] = list(tensors.values())
        try:
            scaler = getattr(self._optimizer, "torch_autocast_gradscaler", None)
            if tensors and scaler:
                scaler.step(inner)
                scaler.update()
            elif tensors:
                inner.step()
            for weight, shard in zip(weights, master.detach().split(widths), strict=True):
                if weight in tensors:
                    start, stop = weight.span
                    shard[: stop - start] = tensors[weight].detach().reshape(-1)[start:stop]
        finally:
            inner.param_groups[number]["params"] = []
            for weight, tensor in tensors.items():
                self._states[weight.id], tensor.grad = inner.state.pop(tensor), None
                tensor.data = tensor.data.new_empty(0)

    def state_of(self, weight: Weight) -> State:
        return self._states.get(weight.id, {})

    def load(self, states: Mapping[Weight, State]) -> None:
        device = self._optimizer.fp32_partitioned_groups_flat[0].device
        self._states = {
            weight.id: {k: v.to(device) if isinstance(v, Tensor) and k != "step" else v for k, v in state.items()}
            for weight, state in states.items()
        }

    def give_up(self, cause: str) -> None:
        warn_once(
            f"{type(self._optimizer.optimizer).__name__} seems to update a weight by its shape or norm, but gets "
            f"flat slices of many weights, so the result differs from that without ZeRO-3. It cannot have them whole, "
            f"as {cause}."
        )


def start_if_needed(optimizer: Optimizer, budget: int) -> None:
    inner, updates = optimizer.optimizer, updates_of(optimizer)
    if not OPTIMIZER_SHAPES.on or not _depends_on_shapes(inner, optimizer.fp32_partitioned_groups_flat[0].device):
        return
    whole, numel = WholeOptimizer(optimizer), sum(weight.numel for group in updates.groups for weight in group)
    if 2 * numel > budget:
        whole.give_up(f"{numel:,} parameters and their gradients exceed stage3_max_live_parameters ({budget:,})")
    elif not all(weight.is_plain for group in updates.groups for weight in group) or optimizer.swap_optimizer:
        whole.give_up("they are on NVMe or sharded by MiCS")
    else:
        updates.whole = whole


def _depends_on_shapes(inner: torch.optim.Optimizer, device: torch.device) -> bool:
    """A second optimizer of its kind steps two small matrices, and a third the same values as one flat tensor."""
    if (inspect.unwrap(type(inner).step).__module__ or "").startswith(_ELEMENTWISE):
        return False
    noise = torch.randn(4, 48, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(device)
    noise[:, :24] *= 5
    try:
        with torch.random.fork_rng([]):
            results = [
                [_trial(inner, group, noise, shapes) for shapes in (_TRIAL, [(48,)])] for group in inner.param_groups
            ]
    except Exception:  # Whole weights are right for any optimizer.
        return True
    return any((flat - whole).norm() > 1e-3 * whole.norm() for whole, flat in results)


def _trial(inner: torch.optim.Optimizer, group: State, noise: Tensor, shapes: Sequence[tuple[int, ...]]) -> Tensor:
    """What three steps change. The group's learning rate may be that of a warm-up's start, or too small to show."""

    def cut(row: Tensor) -> list[Tensor]:
        return [part.reshape(shape).clone() for part, shape in zip(row.chunk(len(shapes)), shapes, strict=True)]

    params, accepted = [part.requires_grad_() for part in cut(noise[0])], inspect.signature(type(inner)).parameters
    options = {key: value for key, value in inner.defaults.items() if key in accepted}
    settings = group | {"params": params} | ({} if group.get("lr") is None else {"lr": 0.1})
    trial = type(inner)([settings], **options)
    getattr(trial, "train", bool)()  # Schedule-free optimizers insist on it.
    for row in noise[1:]:
        for param, grad in zip(params, cut(row), strict=True):
            param.grad = grad
        trial.step()
    return torch.cat([param.detach().reshape(-1) for param in params]) - noise[0]


def _whole(weights: Sequence[Weight], flat: Tensor) -> list[Tensor]:
    """From each rank's flat tensor of their shards."""
    channel = transfer.channel_of(weights[0])
    rows = flat.to(weights[0].rank_device).repeat(channel.size, 1)
    with channel.watched("in the optimizer step"):
        transfer.finish(transfer.fill_rows(rows, channel), channel, rows.device)
    parts = rows.to(flat.device).split([weight.shard_numel for weight in weights], dim=1)
    return [part.reshape(-1)[: w.numel].view(w.shape).clone() for w, part in zip(weights, parts, strict=True)]
