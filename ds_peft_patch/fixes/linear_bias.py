"""0.16's own linear function crashes in backward on a trained bias beside a frozen weight."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.autograd.function import FunctionCtx

from ds_peft_patch.patches import LINEAR_BIAS
from ds_peft_patch.wrapping import wrapped


@LINEAR_BIAS.installs("deepspeed")
def _training_biases() -> AbstractContextManager[None]:
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3 as Linear

    return nullcontext() if "setup_context" in vars(Linear) else wrapped(Linear, "backward", _backward)


def _backward(original: Callable[..., object], ctx: FunctionCtx, grad: Tensor) -> object:
    if ctx.needs_input_grad[1:] != (False, True):
        return original(ctx, grad)
    for_input = grad @ ctx.saved_tensors[1].to(grad.dtype) if ctx.needs_input_grad[0] else None
    return for_input, None, grad.reshape(-1, grad.shape[-1]).sum(0)
