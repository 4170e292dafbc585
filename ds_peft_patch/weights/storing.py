"""Putting a new value in every place where this rank keeps a weight, once the ranks have agreed on it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.shards import Format
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.weight import Weight, placeholders


def store(weight: Weight, value: Tensor, *, keep_precision: bool = False) -> None:
    """Make `value`, which all ranks have whole, the weight's: in the shard, the whole copy and the master.

    With `keep_precision`, the master keeps its extra digits wherever an element is unchanged. It communicates only for
    shards on NVMe.
    """
    value, (start, stop) = value.detach(), weight.span
    if isinstance(weight, Gradient):
        return weight.put(value.reshape(-1)[start:stop])
    if weight.await_whole() and value.data_ptr() != weight.data.data_ptr():
        weight.data.copy_(value)
    part = value.reshape(-1)[start:stop]
    if weight.format is Format.NVME:
        with placeholders([weight]):
            _store_through_deepspeed(weight, value)
    else:
        weight.shard.copy_(part)
    _update_copies(weight, part.to(weight.dtype), keep_precision)
    for twin in weight.twins or ():
        if twin is not weight and twin.await_whole():
            twin.data.copy_(value)
    return None


def shard_changed(weight: Weight, *, keep_precision: bool = False) -> None:
    """Call after writing to a weight's shard, and to its whole copy if it has one."""
    _update_copies(weight, weight.shard, keep_precision)


def _update_copies(weight: Weight, part: Tensor, keep_precision: bool) -> None:
    weight.note_change()
    for each in weight.twins or [weight]:
        each.param.ds_secondary_tensor = None  # hpZ's copy; DeepSpeed rebuilds it at the next release
        Weights.current.exposed.pop(each, None)
        if each.optimizer:
            with placeholders():
                _update_master(each, part, keep_precision)


def _update_master(weight: Weight, part: Tensor, keep_precision: bool) -> None:
    """The master is the optimizer's fp32 copy of the shard, from which each step overwrites the shard."""
    from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param

    param, trainable = weight.param, weight.param.requires_grad
    # DeepSpeed's setter ignores a parameter that set_adapter has frozen, yet the next step copies its master.
    param.requires_grad = True
    try:
        if keep_precision and (rounding := weight.engine_dtype or part.dtype) != torch.float32:
            master = safe_get_local_fp32_param(param)[: len(part)].to(part.device)
            part = master.where(master.to(rounding) == part, part)
        safe_set_local_fp32_param(param, nn.functional.pad(part, (0, weight.shard_numel - len(part))))
    finally:
        param.requires_grad = trainable


def _store_through_deepspeed(weight: Weight, value: Tensor) -> None:
    param, was_whole, users = weight.param, weight.await_whole(), weight.users
    value = value.to(weight.device, weight.dtype)
    if was_whole:
        weight.release()
    param.all_gather()  # swaps the shard in
    weight.data, param.ds_active_sub_modules = value, set()
    param.partition(has_been_updated=True)
    param.ds_active_sub_modules = users
    if was_whole:
        param.all_gather()
