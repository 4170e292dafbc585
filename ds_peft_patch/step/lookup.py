"""`nn.Embedding.forward` on a partitioned table."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_peft_patch.weights import Hold, State, Weight, gather, rows, weight_of
from ds_peft_patch.weights.tensor.autograd import Connect
from ds_peft_patch.weights.weight import untracked

Forward = Callable[[nn.Embedding, Tensor], Tensor]


def forward(module: nn.Embedding, ids: Tensor, original: Forward) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(forward)(module, ids, original)
    if not (table := weight_of(module._parameters.get("weight"))):
        return original(module, ids)
    owner, renormalized = type(module).__name__, functools.partial(_renormalized, module)
    updates = module.max_norm is not None and table.state is not State.OPEN and table.is_plain
    if updates:  # max_norm changes the table itself, at the rows that any rank looks up.
        rows.update(table, _distinct(table, ids)[0], renormalized)
    if table.await_whole() and not updates:
        return original(module, ids)
    learns = table.param.requires_grad and torch.is_grad_enabled()
    if table.await_whole() or (learns and table.engine) or not table.is_plain:
        with gather.held([table], rows.WHAT, Hold.COMPUTE), untracked([table] if updates else []):
            table.refuse_gradients(owner)
            return original(module, ids)
    distinct, positions = _distinct(table, ids)
    found = rows.lookup(table, distinct)
    output = F.embedding(positions.to(found.device), found if module.max_norm is None else renormalized(found))
    # The output depends on the table, as it would unpartitioned.
    return Connect.apply(table.param, [output], lambda _: table.raise_for_gradient(owner)) if learns else output


def _distinct(table: Weight, ids: Tensor) -> tuple[Tensor, Tensor]:
    distinct, positions = ids.unique(return_inverse=True)
    distinct = distinct.cpu()
    # torch's own error for an id out of range or of the wrong type, before this rank has involved the others.
    F.embedding(distinct, distinct.new_zeros(()).expand(table.shape[0], 1))
    return distinct.long(), positions


def _renormalized(module: nn.Embedding, found: Tensor) -> Tensor:
    return F.embedding(torch.arange(len(found), device=found.device), found, None, module.max_norm, module.norm_type)
