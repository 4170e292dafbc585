"""Calls into a model from outside: its own forward under an engine, and `generate`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import nn

from ds_peft_patch.patching import replaced
from ds_peft_patch.ranks import company
from ds_peft_patch.zero import engines, shards, transfer

_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(engine: engines.Engine) -> None:
    """Go around the engine's hooks on the modules that users call: the root, and the models inside it."""
    for module in engine.root.modules():
        if module is engine.root or hasattr(type(module), "save_pretrained"):
            vars(module)["_call_impl"] = MethodType(_call_impl, module)
            _watched.add(module)


def unwatch_all() -> None:
    for module in _watched:
        vars(module).pop("_call_impl", None)
    _watched.clear()


def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call, engine = type(module)._call_impl, engines.engine_of(module)
    if not engine or engine.running or not engines.is_hooked(module):
        return call(module, *args, **kwargs)
    with ExitStack() as stack:
        stack.enter_context(replaced(engine, "running", True))
        engine.absorb_additions()
        if not torch.is_grad_enabled() and not engine.lockstep and not _everyone_runs(module):
            stack.enter_context(engines.unhooked(module))  # An uneven evaluation: the engine's gathers need all ranks.
        elif not getattr(module._parameters, "_in_forward", True):
            # DeepSpeed gathers what a parent reads from a child only under this flag, which a direct call leaves unset.
            tables = [part._parameters for part in module.modules() if hasattr(part._parameters, "_in_forward")]
            _set_in_forward(tables, True)
            stack.callback(_set_in_forward, tables, False)
        return call(module, *args, **kwargs)


def _set_in_forward(tables: list[Any], value: bool) -> None:
    for table in tables:
        table._in_forward = value


def _everyone_runs(module: nn.Module) -> bool:
    param = next(filter(shards.is_partitioned, module.parameters()), None)
    if param is None or torch._C._current_graph_task_id() != -1:
        return True
    channel = transfer.channel_of(param)
    return len(company.roll_call(channel, f"running {type(module).__name__}", param.ds_id)) == channel.size


def generate(model: nn.Module, synced_gpus: bool | None, run: Callable[[bool | None], Any]) -> Any:
    """Ranks that finish early serve the rest. transformers' own remedy, `synced_gpus`, hangs unless all take part."""
    params = shards.partitioned_in(model)
    if not params or all(map(shards.is_held, params)):
        return run(synced_gpus)
    channel = transfer.channel_of(params[0])
    with company.together(channel, f"generating with {type(model).__name__}", params[0].ds_id) as members:
        on_engine = len(members) == channel.size and engines.is_hooked(model)
        return run(synced_gpus if on_engine or synced_gpus else False)
