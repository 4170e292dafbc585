"""Gradients of weights that are used outside their own module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.ranks.threads import is_background_thread
from ds_peft_patch.weights.alias import Alias, Intercepted, tracks, weight_behind
from ds_peft_patch.weights.weight import Weight


class Connect(torch.autograd.Function):
    """Puts a value into the graph after `anchor`, and passes its gradient through `deliver`."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, anchor: Tensor, value: list[Tensor], deliver: Callable[[Tensor], Tensor | None]
    ) -> Tensor:
        ctx.deliver = deliver
        return value[0].detach()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.deliver(grad), None, None


def connected(weight: Weight, value: Tensor) -> Tensor:
    """`value` as a tensor whose gradient is the weight's."""
    if weight.hooks and not is_background_thread():
        with weight.in_true_shape():
            return Connect.apply(weight.param, [value], lambda grad: grad)
    result = Connect.apply(any_view(), [value], functools.partial(_refuse, weight))
    weight.graphs.add(result.grad_fn)
    return result


def connected_to_leaf(alias: Alias, value: Tensor) -> Tensor:
    return Connect.apply(alias, [value], lambda grad: grad)


def any_view() -> Tensor:
    """A tensor that is in a graph, as a view of a trainable weight is."""
    with torch.enable_grad():
        return torch.empty_strided((), (), device="cpu", requires_grad=True).view(())


def refuse_write_in_graph(targets: Sequence[Tensor]) -> None:
    """torch's own rule, which it cannot apply to a shard or a copy."""
    if torch.is_grad_enabled() and any(isinstance(tensor, Intercepted) and tracks(tensor) for tensor in targets):
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")


def with_inputs(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], intercepted: list[Tensor]
) -> Any:
    """`torch.autograd.grad`, or `backward(inputs=...)`. A weight without an engine is not in the graph itself."""
    if any(weight and weight.graphs for weight in map(weight_behind, intercepted)):
        raise UnsupportedError(
            f"torch.autograd.{func.__name__} wants the gradient of a partitioned weight with no engine.\n"
            "Pass the model to deepspeed.initialize, or ask inside `with ds_peft_patch.gathered(model):`."
        )
    return func(*args, **kwargs)


def _refuse(weight: Weight, grad: Tensor) -> None:
    if grad.any():  # Scripts add `0 * weight.sum()` to a loss to keep DDP from waiting for that weight.
        weight.raise_for_gradient("an expression outside any module")
