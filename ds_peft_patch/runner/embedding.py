"""`nn.Embedding.forward` on a partitioned table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from ds_peft_patch.weights import gather, rows
from ds_peft_patch.weights.finding import sharded
from ds_peft_patch.weights.param import MARK, ShardedParam, seeing_placeholders, untracked
from ds_peft_patch.wrapping import replaced

Forward = Callable[[nn.Embedding, Tensor], Tensor]


def looking_up_rows() -> AbstractContextManager[None]:
    original = nn.Embedding.forward

    # TorchScript compiles the source behind __wrapped__ with this module's globals, and so needs `F` here.
    @functools.wraps(original)
    def forward(self: nn.Embedding, input: Tensor) -> Tensor:
        # Not self.weight: under fx that is a proxy, which has every attribute.
        if hasattr(self._parameters.get("weight"), MARK):
            return _forward(self, input, original)
        return original(self, input)

    return replaced(nn.Embedding, "forward", forward)


def _forward(module: nn.Embedding, ids: Tensor, original: Forward) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_forward)(module, ids, original)
    if not (table := sharded(module._parameters.get("weight"))):
        return original(module, ids)
    owner, renormalized = type(module).__name__, functools.partial(_renormalized, module)
    updates = module.max_norm is not None and not table.gathered_by_user and table.is_plain
    if updates:  # max_norm changes the table itself, at the rows that any rank looks up.
        rows.update(table, _distinct(table, ids)[0], renormalized)
    if table.is_gathered and not updates:
        return original(module, ids)
    learns = table.param.requires_grad and torch.is_grad_enabled()
    if table.is_gathered or (learns and table.engine) or not table.is_plain:
        with gather.held([table], rows.WHAT, stores=None), untracked([table] if updates else []):
            table.guard(owner)
            return original(module, ids)
    distinct, positions = _distinct(table, ids)
    found = rows.lookup(table, distinct)
    output = F.embedding(positions.to(found.device), found if module.max_norm is None else renormalized(found))
    with seeing_placeholders():
        return _Unreduced.apply(table.param, output, table, owner) if learns else output


class _Unreduced(torch.autograd.Function):
    """Makes the output depend on the table, as it would unpartitioned, and refuses the gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, _: nn.Parameter, output: Tensor, table: ShardedParam, owner: str) -> Tensor:
        ctx.table, ctx.owner = table, owner
        return output.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, _: Tensor) -> tuple[None, ...]:
        ctx.table.refuse_gradient(ctx.owner)
        return None, None, None, None


def _distinct(table: ShardedParam, ids: Tensor) -> tuple[Tensor, Tensor]:
    distinct, positions = ids.unique(return_inverse=True)
    distinct = distinct.cpu()
    # torch's own error for an id out of range or of the wrong type, before this rank has involved the others.
    F.embedding(distinct, distinct.new_zeros(()).expand(table.shape[0], 1))
    return distinct.long(), positions


def _renormalized(module: nn.Embedding, found: Tensor) -> Tensor:
    return F.embedding(torch.arange(len(found), device=found.device), found, None, module.max_norm, module.norm_type)
