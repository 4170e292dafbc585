"""New parameters and modules made from partitioned ones: deep copies and `Embedding.from_pretrained`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.zero import construction, engines, reads, runner, shards, writes


def copy_of(param: Tensor) -> Tensor:
    return _derive(param, param.requires_grad, "copying a partitioned parameter", share=False)


def revive(module: nn.Module) -> None:
    """Set up a module that `deepcopy` has just filled in."""
    for child in module._modules.values():
        # A __deepcopy__ of its own, such as weight_norm gives it, has copied its __dict__ without __setstate__.
        if hasattr(type(child), "__deepcopy__") and not engines.engine_of(child):
            child.__dict__ = engines.without_engine(vars(child))
            revive(child)
    runner.dismiss(module)
    runner.adopt_if_partitioned(module)


def embedding_around(table: Tensor, freeze: bool, build: Callable[[Tensor], nn.Embedding]) -> nn.Embedding:
    """As in torch, the new weight shares the old one's memory but has a `requires_grad` of its own."""
    with construction.suspended():
        embedding = build(shards.shaped_like(table))
    if table.requires_grad and not freeze:
        embedding.weight = table  # Two trained parameters cannot share shards, and tying them comes to the same.
    else:
        embedding.weight = _derive(table, not freeze, "calling Embedding.from_pretrained", share=True)
    return embedding


def _derive(param: Tensor, requires_grad: bool, what: str, *, share: bool) -> Tensor:
    """A new partitioned parameter with the values of `param`, or an ordinary one for a rank that is on its own."""
    with writes.writing([param], what, optional=True) as agreed:
        if agreed and not shards.oddity(param):
            shard = param.ds_tensor
            if not share:
                shard = shard.detach().to(param.dtype, copy=True)
                vars(shard).update(vars(param.ds_tensor))
            new = nn.Parameter(shards.shaped_like(param), requires_grad)
            _partitioner(param)._convert_to_deepspeed_param(new)
            new.ds_tensor, new.ds_numel_aligned = shard, param.ds_numel_aligned
            shards.empty(new)
            shards.record(new)
            return new
    new = nn.Parameter(reads.read([param], what)[0].clone(), requires_grad)
    if agreed:
        with torch.no_grad():
            param.convert_to_zero_parameters([new])
    return new


def _partitioner(param: Tensor) -> Any:
    """The `zero.Init` that partitioned `param`, which only the closures that it left on it know."""
    return inspect.getclosurevars(param.convert_to_zero_parameters).nonlocals["self"]
