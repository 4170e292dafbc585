"""Whole copies of weights that something else still keeps alive, so that a second use needs no second gather."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights.param import ShardedParam


def remember(purpose: str, weight: ShardedParam, value: Tensor) -> None:
    """`value` must be contiguous, start at the start of its memory, and never be written to."""
    copies = runtime.recent.setdefault(purpose, weakref.WeakKeyDictionary())
    copies[weight] = runtime.generation, StorageWeakRef(value.untyped_storage())


def recall(purpose: str, weight: ShardedParam) -> Tensor | None:
    generation, reference = runtime.recent.get(purpose, {}).get(weight, (None, None))
    if reference is None or generation != runtime.generation or weight in runtime.exposed:
        return None
    if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is None:
        return None
    with torch.inference_mode(False):
        return weight.data.new_empty(0, device=storage.device).set_(storage, 0, weight.shape)


def forget(purpose: str, weight: ShardedParam) -> None:
    runtime.recent.get(purpose, {}).pop(weight, None)
