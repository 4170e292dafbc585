"""A linear layer that is too large to gather at once. An output head is often several times the size of a block."""

from __future__ import annotations

from contextlib import closing

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from ds_peft_patch.weights import Weight, Weights, pieces, transfer, weight_of


def weight_in_pieces(module: nn.Module) -> Weight | None:
    weight = weight_of(module._parameters.get("weight")) if type(module).forward is nn.Linear.forward else None
    if not weight or not weight.is_released or not pieces.are_worthwhile(weight) or weight in Weights.current.exposed:
        return None
    learns = weight.param.requires_grad and torch.is_grad_enabled()
    return None if learns or weight.kind is not nn.Parameter else weight


def forward(module: nn.Linear, input: Tensor) -> Tensor:
    weight = weight_in_pieces(module)
    # torch's own forward has the error for another shape, and handles torch.func's tensors.
    if not weight or input.shape[-1:] != weight.shape[1:] or torch._C._are_functorch_transforms_active():
        return type(module).forward(module, input)
    transfer.channel_of(weight).peers_may_read = True
    output = _Product.apply(input, weight, False)
    return output if module.bias is None else output.add_(module.bias)


class _Product(torch.autograd.Function):
    """x·Wᵀ, or with `transposed` x·W. Each is the other's backward."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weight: Weight, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed
        return _backward(x, weight) if transposed else _forward(x, weight)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(grad, ctx.weight, not ctx.transposed), None, None


def _forward(x: Tensor, weight: Weight) -> Tensor:
    output = None
    with closing(pieces.of(weight, "running Linear")) as arriving:
        for rows, places in arriving:
            product = x @ rows.T
            if output is None:  # Autocast decides its dtype.
                output = product.new_zeros((*x.shape[:-1], weight.shape[0]))
            for here, there in places:
                output[..., there] += product[..., here]
    return output


def _backward(grad: Tensor, weight: Weight) -> Tensor:
    total = grad.new_zeros((*grad.shape[:-1], weight.shape[1]), dtype=torch.promote_types(grad.dtype, torch.float32))
    with closing(pieces.of(weight, "in backward through Linear")) as arriving:
        for rows, places in arriving:
            part = grad.new_zeros((*grad.shape[:-1], len(rows)))
            for here, there in places:
                part[..., here] = grad[..., there]
            total += part @ rows.to(grad.dtype)
    return total.to(grad.dtype)
