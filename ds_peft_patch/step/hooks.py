"""The hooks and marks that DeepSpeed puts on a module: recognizing them, adding them and taking them off."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ds_peft_patch.upstream import Offload
from ds_peft_patch.weights import Weight, modules_under, weights_among
from ds_peft_patch.wrapping import replaced

ModuleState = dict[str, Any]  # a module's __dict__

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [vars(nn.modules.module)[f"_global{table}"] for table in (*_HOOK_TABLES, "_backward_pre_hooks")]
_KEYS = dict.keys  # An OrderedDict's own are slower to go through.
_HOOK_SOURCES = ("deepspeed.runtime.zero.", "deepspeed.runtime.engine", "deepspeed.utils.nvtx")
# What an engine leaves on a module, even after destroy(). The two functions close over that module and that engine.
MARKS = (
    "ds_id", "pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "ds_grads_remaining", "_external_params",
    "ds_external_parameters", "all_parameters", "ds_recompute_parameters", "ds_inflight_param_registry",
    "_original_parameters", "_call_impl", "_zero_patch_inputs",
)  # fmt: skip


def is_hooked(module: nn.Module) -> bool:
    return any(map(_is_engine_hook, module._forward_pre_hooks.values()))


def id_of(module: nn.Module) -> int:
    """The first releases of 0.16 call it `id`."""
    return vars(module).get("ds_id", vars(module).get("id", 0))


def ids_of(offload: Offload, known: set[int]) -> set[int]:
    """Of the hooks by which DeepSpeed gathers. TRL takes them off to generate, and then has new ones made."""
    if not offload.forward_hooks or offload.forward_hooks[-1].id in known:
        return known
    return {handle.id for handle in (*offload.forward_hooks, *offload.backward_hooks)}


def call_without(ids: set[int], module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Call `module` with all its hooks but these."""
    before, after = (state := module.__dict__)["_forward_pre_hooks"], state["_forward_hooks"]
    others = state["_backward_hooks"] or state["_backward_pre_hooks"] or any(_GLOBAL_HOOKS)
    if not others and ids.issuperset(_KEYS(before)) and ids.issuperset(_KEYS(after)):
        return module.forward(*args, **kwargs)
    silenced = [(table, key, table[key]) for table in (before, after) for key in ids.intersection(table)]
    for table, key, _ in silenced:
        table[key] = _nothing
    try:
        return type(module)._call_impl(module, *args, **kwargs)
    finally:
        for table, key, hook in silenced:
            if key in table:
                table[key] = hook


def add(offload: Offload, modules: Sequence[nn.Module]) -> None:
    """Hook modules that were added to the engine's model after it started."""
    from deepspeed.runtime.zero import parameter_offload

    # The first releases of 0.16 have another name.
    register = getattr(offload, "_register_deepspeed_module", None) or offload._register_hooks_recursively
    count = [max(map(id_of, offload.module.modules()))]
    for module in modules:
        count[0] += 1
        # DeepSpeed recurses, and a child may have its hooks already.
        with replaced(module, "children", list), replaced(module, "modules", [module].copy):
            parameter_offload._init_external_params(module)
            parameter_offload._inject_parameters(module, parameter_offload.ZeROOrderedDict)
            register(module, count=count)


def allow_flag(module: nn.Module) -> None:
    """Older releases set `_in_forward` on the `_parameters` of every module, and crash on a plain dict."""
    if type(module._parameters) is dict:
        vars(module)["_parameters"] = OrderedDict(module._parameters)


def remove(module: nn.Module) -> None:
    vars(module).update(stripped(vars(module)))
    for mark in MARKS:
        vars(module).pop(mark, None)


def allow_another_backward(module: nn.Module) -> None:
    """As backward enters a module. DeepSpeed counts down its outputs to gather for, and its inputs to free after."""
    module.applied_pre_backward_ref_cnt += 1
    if getattr(module, "ds_grads_remaining", 0) > 0:
        vars(module)["_zero_patch_inputs"] = module.ds_grads_remaining
    else:
        module.ds_grads_remaining = vars(module).get("_zero_patch_inputs", 0)


def fill_hollow(module: nn.Module) -> None:
    """DeepSpeed gathers nothing for a module whose released weights all have size zero, and then misses them."""
    for weight in weights_among(module._parameters.values()):
        if not weight.numel and weight.is_released:
            weight.fill(weight.data.new_empty(weight.shape))


def fetch_with(module: nn.Module, weights: Sequence[Weight]) -> None:
    """Have the engine fetch `weights` for the backward of `module`. It cannot see a read of what is held already."""
    if is_hooked(module):
        module._external_params.update({id(weight.param): weight.param for weight in weights})


@contextmanager
def gathering_on_access(model: nn.Module, parts: Sequence[nn.Module]) -> Iterator[None]:
    """DeepSpeed gathers what a parent reads from a child only under a flag, which a direct call leaves unset.

    `parts` are the modules that need it. If it is empty, all do.
    """
    unset = not getattr(model._parameters, "_in_forward", True)
    tables = [part._parameters for part in parts or modules_under([model])] if unset else []
    tables = [table for table in tables if hasattr(table, "_in_forward")]
    for table in tables:
        table._in_forward = True
    try:
        yield
    finally:
        for table in tables:
            table._in_forward = False


@contextmanager
def without_gathering_on_access(module: nn.Module) -> Iterator[None]:
    """For a module that is whole in every forward. DeepSpeed's table of parameters makes each look at one slow."""
    theirs = module._parameters
    ours = vars(module)["_parameters"] = OrderedDict(theirs.items())
    try:
        yield
    finally:
        if module._parameters is ours:
            theirs.clear()
            theirs.update(ours)
            vars(module)["_parameters"] = theirs


def without_engine(state: ModuleState) -> ModuleState:
    """The state for a copy of a module, which would otherwise report to the original's engine."""
    if "pre_bwd_fn" not in state and not any(map(_is_engine_hook, state.get("_forward_pre_hooks", {}).values())):
        return state
    return {name: value for name, value in (state | stripped(state)).items() if name not in MARKS}


def stripped(state: ModuleState) -> ModuleState:
    """The tables of hooks and of parameters, as they would be without an engine."""
    tables = {
        table: type(state[table])((key, hook) for key, hook in state[table].items() if not _is_engine_hook(hook))
        for table in _HOOK_TABLES
    }
    return tables | {"_parameters": dict(state["_parameters"].items())}


def _nothing(*_: object) -> None:
    return None


def _is_engine_hook(hook: object) -> bool:
    return hook is _nothing or (getattr(hook, "__module__", None) or "").startswith(_HOOK_SOURCES)
