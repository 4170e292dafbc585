"""Whole copies that are kept from one pass of a model to the next. `step/budget.py` decides which.

A kept copy is apart from its parameter, which stays released. So nothing else has to know of it, and any rank may drop
one at any time: the ranks compare what they have before they count on it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from ds_peft_patch.weights.buffers import is_unshared
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.weight import Weight

_DATA = torch._C.TensorBase.data


class Copy(NamedTuple):
    value: Tensor
    shard: Tensor
    writes: int  # torch's count for the shard
    rows: Tensor | None  # for a trained weight: the same memory, as a gather fills it


class _WatchedShard(Tensor):
    """Scripts write to `param.ds_tensor.data` themselves, and torch counts no write that goes through `.data`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def _rebind(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        torch.autograd.graph.increment_version(self)

    data: Any = property(Tensor.detach, _rebind)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def _ordinary(self) -> Tensor:
        vars(ordinary := self.detach()).update(vars(self))
        return ordinary


def current(weight: Weight) -> Tensor | None:
    """The kept copy, unless this rank knows that the weight has changed since. Nothing may write to it."""
    if (kept := weight.kept) is None:
        return None
    if kept.shard is weight.param.ds_tensor and kept.writes == kept.shard._version:
        return kept.value
    weight.kept = None
    return None


def keep(weight: Weight, value: Tensor) -> None:
    """`value` must be of the shards as they are now."""
    shard = weight.param.ds_tensor
    if type(shard) is not _WatchedShard:
        # A view that the script took earlier has a count of its own. A trained shard lies in a buffer with others.
        can_watch = weight.optimizer or weight.group.size() == 1 or is_unshared(shard)
        if type(shard) is not Tensor or shard.is_inference() or not can_watch:
            return
        shard.__class__ = _WatchedShard
    size, rows = (weight.group.size(), weight.shard_numel), None
    if weight.optimizer and value.untyped_storage().nbytes() == size[0] * shard.nbytes:
        with torch.inference_mode(False):
            rows = value.as_strided(size, (size[1], 1), 0)
    weight.kept = Copy(value, shard, shard._version, rows)


def drop(weights: Iterable[Weight]) -> None:
    for weight in weights:
        weight.kept = None


def drop_all() -> None:
    drop(list(Weights.current.by_id.values()))


def stop_watching() -> None:
    drop_all()
    for weight in list(Weights.current.by_id.values()):
        if type(weight.param.ds_tensor) is _WatchedShard:
            weight.param.ds_tensor.__class__ = Tensor
