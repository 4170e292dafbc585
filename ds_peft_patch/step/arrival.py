"""The hooks by which an engine's weight gets its gradient, also while it is released, and hands it to the engine."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ds_peft_patch.step.state import Models
from ds_peft_patch.weights import Weight, placeholders
from ds_peft_patch.weights.shards import raw

_GET_GRAD, _SET_GRAD = torch._C.TensorBase.grad.__get__, torch._C.TensorBase.grad.__set__


def hook(weight: Weight) -> None:
    """A frozen weight too, as it may be unfrozen at any time."""
    with placeholders():
        param, trainable = weight.param, weight.param.requires_grad
        if weight.hooks or not param.is_floating_point() or param.is_inference():
            return
        param.requires_grad = True
        weight.hooks += [
            param.register_hook(unserializable_hook(functools.partial(_before, weight))),
            param.register_post_accumulate_grad_hook(functools.partial(_after, weight)),
        ]
        param.requires_grad = trainable


def unhook(weight: Weight) -> None:
    while weight.hooks:
        weight.hooks.pop().remove()


def pop_gradient(weight: Weight) -> Tensor:
    with raw():
        grad = _GET_GRAD(param := weight.param)
        _SET_GRAD(param, None)
    return grad


def _before(weight: Weight, _: Tensor) -> None:
    if len(table := weight.hooks[1].hooks_dict_ref()) > 1:  # The user's own hooks must find the gradient still there.
        table[weight.hooks[1].id] = table.pop(weight.hooks[1].id)
    if not weight.is_whole and not Models.current.differentiating and weight.param.requires_grad:
        weight.take_true_shape()


def _after(weight: Weight, _: Tensor) -> None:
    weight.drop_true_shape()
    if engine := weight.engine:
        engine.take_gradient(weight)
