"""Giving a model that is not partitioned, and its optimizer, what a checkpoint holds."""

from __future__ import annotations

import torch
from torch import nn

from ds_peft_patch.checkpoints import optimizers
from ds_peft_patch.checkpoints.contents import Checkpoint, bare, tensors_of, whole_state


def check_model(checkpoint: Checkpoint, model: nn.Module) -> None:
    checkpoint.require_shapes({name: tensor.shape for name, tensor in tensors_of(model).items()})


@torch.no_grad()
def restore_model(checkpoint: Checkpoint, model: nn.Module) -> None:
    for name, tensor in tensors_of(model).items():
        if name in checkpoint.values:
            tensor.copy_(checkpoint.values[name].whole())


def check_optimizer(checkpoint: Checkpoint, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors, members = tensors_of(model), [name for names in _members(model, optimizer) for name in names]
    checkpoint.require_trained([name for name in members if name and tensors[name].requires_grad], members, tensors)
    optimizers.require_alike(checkpoint, optimizer)
    for name in [] if checkpoint.has_whole_states else checkpoint.states:
        optimizers.require_elementwise(checkpoint, name)


def restore_optimizer(checkpoint: Checkpoint, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    groups, members = optimizer.state_dict()["param_groups"], _members(model, optimizer)
    states = {
        index: optimizers.for_optimizer(whole_state(checkpoint.states[name]), optimizer)
        for group, names in zip(groups, members, strict=True)
        for index, name in zip(group["params"], names, strict=True)
        if checkpoint.states.get(name)
    }
    optimizer.load_state_dict({"state": states, "param_groups": optimizers.settings_for(checkpoint, groups, members)})


def _members(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    names = {param: bare(name) for name, param in model.named_parameters()}
    return [[names.get(param, "") for param in group["params"]] for group in optimizer.param_groups]
