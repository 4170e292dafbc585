"""The hooks and marks that DeepSpeed puts on a module: recognizing them, adding them and taking them off."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from ds_peft_patch.runner import forward
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import replaced

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

ModuleState = dict[str, Any]  # a module's __dict__

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_GLOBAL_HOOKS = [vars(nn.modules.module)[f"_global{table}"] for table in (*_HOOK_TABLES, "_backward_pre_hooks")]
_HOOK_SOURCES = ("deepspeed.runtime.zero.", "deepspeed.runtime.engine", "deepspeed.utils.nvtx")
# What an engine leaves on a module, even after destroy(). The two functions close over that module and that engine.
_MARKS = (
    "ds_id", "pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "ds_grads_remaining", "_external_params",
    "ds_external_parameters", "all_parameters", "ds_recompute_parameters", "ds_inflight_param_registry",
    "_original_parameters", "_call_impl",
)  # fmt: skip


def is_hooked(module: nn.Module) -> bool:
    return any(map(_is_engine_hook, module._forward_pre_hooks.values()))


def is_callable(module: nn.Module) -> bool:
    """Containers are not."""
    return type(module).forward is not nn.Module.forward


def is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained")


def id_of(module: nn.Module) -> int:
    """The first releases of 0.16 call it `id`."""
    return vars(module).get("ds_id", vars(module).get("id", 0))


def ids_of(offload: DeepSpeedZeRoOffload, known: set[int]) -> set[int]:
    """Of the hooks by which DeepSpeed gathers. TRL takes them off to generate, and then has new ones made."""
    if not offload.forward_hooks or offload.forward_hooks[-1].id in known:
        return known
    return {handle.id for handle in (*offload.forward_hooks, *offload.backward_hooks)}


def call_without(ids: set[int], module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Call `module` with all its hooks but these."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    others = module._backward_hooks or module._backward_pre_hooks or any(_GLOBAL_HOOKS)
    if not others and ids.issuperset(before) and ids.issuperset(after):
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


def add(offload: DeepSpeedZeRoOffload, modules: Sequence[nn.Module]) -> None:
    """Hook modules that were added to the engine's model after it started."""
    from deepspeed.runtime.zero import parameter_offload

    # The first releases of 0.16 have another name.
    register = getattr(offload, "_register_deepspeed_module", None) or offload._register_hooks_recursively
    count = [max(map(id_of, offload.module.modules()))]
    for module in modules:
        count[0] += 1
        forward.dismiss(module)
        # DeepSpeed recurses, and a child may have its hooks already.
        with replaced(module, "children", list), replaced(module, "modules", [module].copy):
            parameter_offload._init_external_params(module)
            parameter_offload._inject_parameters(module, parameter_offload.ZeROOrderedDict)
            register(module, count=count)


def remove(module: nn.Module) -> None:
    vars(module).update(_stripped(vars(module)))
    for mark in _MARKS:
        vars(module).pop(mark, None)


def fetch_with(module: nn.Module, weights: Sequence[ShardedParam]) -> None:
    """Have the engine fetch `weights` for the backward of `module`. It cannot see a read of what is held already."""
    if is_hooked(module):
        module._external_params.update({id(weight.param): weight.param for weight in weights})


@contextmanager
def bypassed(root: nn.Module) -> Iterator[None]:
    """Run `root` without its engine. The engine's trace and gathered set stay the same as on the other ranks."""
    with ExitStack() as stack:
        for module in root.modules():
            if is_hooked(module):
                state = vars(module)
                stripped = _stripped(state)
                stack.callback(state.update, {name: state[name] for name in stripped})
                state.update(stripped)
                stack.enter_context(forward.borrowed(module))
        yield


def without_engine(state: ModuleState) -> ModuleState:
    """The state for a copy of a module, which would otherwise report to the original's engine."""
    if "pre_bwd_fn" not in state and not any(map(_is_engine_hook, state.get("_forward_pre_hooks", {}).values())):
        return state
    return {name: value for name, value in (state | _stripped(state)).items() if name not in _MARKS}


def _stripped(state: ModuleState) -> ModuleState:
    tables = {
        table: type(state[table])((key, hook) for key, hook in state[table].items() if not _is_engine_hook(hook))
        for table in _HOOK_TABLES
    }
    return tables | {"_parameters": dict(state["_parameters"].items())}


def _nothing(*_: object) -> None:
    return None


def _is_engine_hook(hook: object) -> bool:
    return hook is _nothing or (getattr(hook, "__module__", None) or "").startswith(_HOOK_SOURCES)
