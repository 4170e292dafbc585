"""The gradient of a partitioned weight. It is cut into the same shards, and so is read and written as a weight is."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from ds_peft_patch.weights.shards import Format
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.weight import State, Weight

_WEIGHT_BITS = 28


class Store(Protocol):
    """Where an engine's gradients are, as far as one of them needs to know."""

    norms: dict[str, dict[int, list[float]]]  # by statistic and weight id, one number from each rank

    def shards(self) -> Mapping[int, Tensor]: ...

    def shard_of(self, gradient: Gradient) -> Tensor: ...

    def note_write(self, gradient: Gradient) -> None: ...

    def zero(self, gradient: Gradient) -> None: ...


class Gradient(Weight):
    """What `p.grad` is an alias of. It is never whole, and its shards are those that the optimizer will read.

    They hold the loss scale, and lack what the user has multiplied by since the ranks last met.
    """

    def __init__(self, weight: Weight, store: Store, key: int) -> None:
        self.weight, self.param, self.store, self.id = weight, weight.param, store, key
        self.scale, self.multiplier, self.zeroed = 1.0, 1.0, False
        self.shown = 0  # the id() of the alias that is `p.grad` itself
        self.version, self.holds, self.recent, self.aliases = 0, [], {}, weakref.WeakValueDictionary()
        self.interceptor = self.twins = self.addresses = self.kept = self.engine_ref = None

    @property
    def factor(self) -> float:
        return 0.0 if self.zeroed else self.multiplier / self.scale

    def true_values(self, stored: Tensor) -> Tensor:
        if self.zeroed:
            return torch.zeros_like(stored, dtype=self.dtype)
        return stored.to(self.dtype) if self.factor == 1 else stored.to(self.dtype) * self.factor

    def put(self, part: Tensor) -> None:
        """Give this rank's part new true values. An overflow stays, as the step must see it to lower the loss scale."""
        shard = self.shard
        if self.scale != 1:
            part = part.to(shard.device, torch.float32) * self.scale
            part = part if self.zeroed else part.where(shard.isfinite(), shard)
        shard.copy_(part)
        self.multiplier = 1.0
        self.store.note_write(self)
        self.note_change()

    @property
    def dtype(self) -> torch.dtype:
        """Without its loss scale, a gradient would underflow in fp16."""
        stored = self.padded_shard.dtype
        return torch.float32 if stored == torch.float16 else stored

    @property
    def padded_shard(self) -> Tensor:
        return self.store.shard_of(self)

    stored = padded_shard

    @property  # type: ignore[misc]
    def data(self) -> Tensor:
        return self.weight.data.new_empty(0, dtype=self.dtype)

    @property
    def format(self) -> Format:
        return Format.PLAIN

    @property
    def state(self) -> State:
        return State.RELEASED

    @property
    def is_whole(self) -> bool:
        return False

    @property
    def is_released(self) -> bool:
        return True

    def await_whole(self) -> bool:
        return False


def key_of(weight_id: int, serial: int) -> int:
    """A gradient's id. `serial` tells it from the weight's earlier ones, which a script may still hold."""
    return -1 - (serial << _WEIGHT_BITS | weight_id)


def weight_id_of(key: int) -> int:
    return (-1 - key) % (1 << _WEIGHT_BITS)


def find(key: int) -> Gradient | None:
    """As much of a gradient as it takes to serve it."""
    weight = Weights.current.by_id.get(weight_id_of(key))
    store = weight.engine.gradient_store() if weight and weight.engine else None
    return Gradient(weight, store, key) if weight and store else None
