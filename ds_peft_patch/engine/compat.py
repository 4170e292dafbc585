"""Repairs of faults in particular DeepSpeed releases."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor, nn

from ds_peft_patch.weights.device import accelerator
from ds_peft_patch.wrapping import Call, replaced, wrapped

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init

_BACKWARD_MARKS = ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt")


def gather_completely(call: Call[None], params: Sequence[nn.Parameter]) -> None:
    """Older releases wait only for the last transfer, which gloo may finish first, and give all the first dtype."""
    risky = accelerator().is_synchronized_device() or len({param.ds_tensor.dtype for param in params}) > 1
    for batch in [[param] for param in params] if risky and _waits_for_last_only(call.function) else [params]:
        call(param_list=batch)


def training_biases() -> AbstractContextManager[None]:
    """0.16's own linear function crashes in backward on a trained bias beside a frozen weight."""
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3 as Linear

    return nullcontext() if "setup_context" in vars(Linear) else wrapped(Linear, "apply", _add_bias_outside)


def taking_values(call: Call[Callable[..., Tensor]]) -> Callable[..., Tensor]:
    """zero.Init's `torch.Tensor(...)` takes a list for a shape, where torch's takes it for the values."""
    new = call()

    def construct(cls: type, *args: object, **kwargs: object) -> Tensor:
        if len(args) != 1 or type(args[0]) not in (list, tuple, numpy.ndarray):
            return new(cls, *args, **kwargs)
        return new(cls, 0, **kwargs).new_tensor(args[0])

    return construct


def keep_dtype(call: Call[None], init: Init, dtype: torch.dtype | None) -> None:
    call()
    init.dtype = dtype or init.dtype


def own_marks() -> AbstractContextManager[None]:
    """Some releases ask `hasattr` whether a module has its backward hooks. PEFT's wrappers pass that on to the module
    inside, and would share its hooks and its counter."""
    from deepspeed.runtime.zero import parameter_offload

    register = getattr(parameter_offload.DeepSpeedZeRoOffload, "_register_deepspeed_module", None)
    asks = register and "hasattr" in inspect.unwrap(register).__code__.co_names
    return replaced(parameter_offload, "hasattr", _has_own) if asks else nullcontext()


def _has_own(owner: object, name: str) -> bool:
    return name in vars(owner) if name in _BACKWARD_MARKS else hasattr(owner, name)


def _add_bias_outside(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return linear(x, weight)
    if weight.requires_grad or not bias.requires_grad:
        return linear(x, weight, bias)
    output = linear(x, weight)
    return output + bias.to(output.dtype)


@functools.cache
def _waits_for_last_only(gather: Callable[..., None]) -> bool:
    try:
        return "launch_handles[-1].wait()" in inspect.getsource(gather)
    except OSError:
        return True
