"""Calls into an engine's model from outside, which may come from only some ranks or bypass `engine.forward`."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from types import MethodType
from typing import TYPE_CHECKING

import torch
from torch import nn

from ds_peft_patch.engine import hooks, steps
from ds_peft_patch.engine.tracking import Engine, engine_of
from ds_peft_patch.ranks.stacks import in_backward
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import pointers
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.finding import first_sharded, modules_under
from ds_peft_patch.wrapping import replaced

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict


def watch(engine: Engine) -> None:
    """Go around the engine's hooks on the modules that users call: the root, and the models inside it."""
    for module in engine.root.modules():
        if module is engine.root or hooks.is_model(module):
            vars(module)["_call_impl"] = MethodType(_call_impl, module)
            runtime.altered[module] = _unwatch


def _unwatch(module: nn.Module) -> None:
    vars(module).pop("_call_impl", None)


def _call_impl(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    call, engine = type(module)._call_impl, engine_of(module)
    if not engine or engine.running or not hooks.is_hooked(module):
        return call(module, *args, **kwargs)
    with ExitStack() as stack:
        stack.enter_context(replaced(engine, "running", True))
        if not in_backward():  # A checkpointed layer runs again in autograd's own thread.
            stack.enter_context(runtime.running)
            runtime.trainer = threading.get_ident()
            if torch.is_grad_enabled():
                steps.recover(engine)
        engine.absorb_additions()
        pointers.expire()
        if not engine.lockstep and not _everyone_runs(engine, module):
            stack.enter_context(hooks.bypassed(module))  # An uneven evaluation: the engine's gathers need all ranks.
            return call(module, *args, **kwargs)
        if not in_backward():
            stack.enter_context(engine.blocks.forward(engine.trains))
        if not getattr(module._parameters, "_in_forward", True):
            # DeepSpeed gathers what a parent reads from a child only under this flag, which a direct call leaves unset.
            tables = [part._parameters for part in modules_under([module]) if hasattr(part._parameters, "_in_forward")]
            _set_in_forward(tables, True)
            stack.callback(_set_in_forward, tables, False)
        return call(module, *args, **kwargs)


def _set_in_forward(tables: list[ZeROOrderedDict], value: bool) -> None:
    for table in tables:
        table._in_forward = value


def _everyone_runs(engine: Engine, module: nn.Module) -> bool:
    if not (weight := first_sharded(module)) or in_backward():
        return True
    what = f"running {type(module).__name__}"
    if torch.is_grad_enabled() and engine.trains:
        steps.meet(engine, what, "forward")
        return True
    channel = transfer.channel_of(weight)
    return len(channel.members(what, weight.id, patient=True)) == channel.size
