"""Calls into an engine's model from outside, which may come from only some ranks or bypass `engine.forward`."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from types import MethodType
from typing import TYPE_CHECKING

import torch
from torch import nn

from ds_peft_patch.engine import failures, hooks, steps
from ds_peft_patch.engine.tracking import Engine, engine_of
from ds_peft_patch.ranks.rounds import Reply
from ds_peft_patch.ranks.stacks import in_backward
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import pointers
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.device import make_current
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
            if runtime.trainer != threading.get_ident() and (weight := first_sharded(module)):
                make_current(weight.rank_device)
            runtime.trainer = threading.get_ident()
            failures.notice(engine)
            if torch.is_grad_enabled():
                failures.drop_failed_batch(engine)
        engine.absorb_additions()
        pointers.expire()
        if not _may_use_engine(engine, module):
            stack.enter_context(hooks.bypassed(module))  # as in an uneven evaluation
            return call(module, *args, **kwargs)
        if not in_backward():
            stack.enter_context(failures.in_forward(engine))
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


def _may_use_engine(engine: Engine, module: nn.Module) -> bool:
    """Without lockstep, its gathers need all ranks."""
    if not (weight := first_sharded(module)) or in_backward():
        return True
    what, failed = f"running {type(module).__name__}", engine.failed_at is not None
    if engine.lockstep:
        reply = Reply(agreed=True)
    elif torch.is_grad_enabled() and engine.trains:
        reply = steps.meet(engine, what, "forward", failed)
    else:  # A rank that keeps the model whole would skip gathers that the others make.
        reply = transfer.channel_of(weight).together(what, (weight.id, weight.is_open), failed, patient=True)
    if not reply.agreed:
        failures.refuse_if_left_behind(engine)
    elif failed or any(reply.amounts):
        failures.start_afresh(engine)
    return reply.agreed
