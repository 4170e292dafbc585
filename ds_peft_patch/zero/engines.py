"""Which modules an engine has hooked, and passing modules between an engine and the engine-less runner."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.patching import replaced
from ds_peft_patch.zero import runner, shards, transfer, writes

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_HOOK_SOURCES = ("deepspeed.runtime.zero.", "deepspeed.runtime.engine", "deepspeed.utils.nvtx")
# What an engine leaves on a module, even after destroy(). The two functions close over that module and that engine.
_MARKS = (
    "ds_id", "pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "ds_grads_remaining", "_external_params",
    "ds_external_parameters", "all_parameters", "ds_recompute_parameters", "ds_inflight_param_registry",
    "_original_parameters", "_call_impl",
)  # fmt: skip
_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()


class Engine:
    """What the plugin knows of one ZeRO-3 engine. It lives on DeepSpeed's hook manager, as long as that does."""

    def __init__(self, offload: Any) -> None:
        self.offload, self.root = offload, offload.module
        self.deepspeed: Any = lambda: None  # weak reference to the DeepSpeedEngine
        self.lockstep: Any = None  # a GradientQueue, if ranks may diverge
        self.changed = False  # whether modules or parameters may have been added since it was hooked
        self.was_cast = False
        self.running = False
        offload._zero_patch = self
        self._own(self.root.modules())

    def await_prefetch(self, param: Tensor) -> None:
        # It stays in the registry, so that DeepSpeed goes on to release it just as the other ranks do.
        if handle := self.root.ds_inflight_param_registry.get(param):
            handle.wait()
            if not shards.accelerator().is_synchronized_device():
                shards.accelerator().synchronize()

    def absorb_additions(self) -> None:
        """Partition and hook what was added after `deepspeed.initialize`, such as a second adapter."""
        if not self.changed:
            return
        fresh = [param for param in self.root.parameters() if not shards.is_partitioned(param)]
        if fresh:
            anchor = shards.partitioned_in(self.root)[0]
            with writes.writing([anchor], "running a model with a newly added adapter or module"):
                anchor.convert_to_zero_parameters(param_list=fresh)
        unhooked = [module for module in self.root.modules() if engine_of(module) is not self]
        if unhooked:
            self._hook(unhooked)
        if (fresh or unhooked) and not (coordinator := self.offload.param_coordinator).is_invalid_trace():
            coordinator._invalidate_trace()
        self._own(self.root.modules())
        if engine := self.deepspeed():  # Its checkpoints look frozen parameters up here.
            engine.param_names = {param: name for name, param in self.root.named_parameters()}
        self.changed = False

    def retire(self, modules: Iterable[nn.Module]) -> None:
        """Hand `modules` to the runner."""
        mine = [module for module in modules if engine_of(module) is self]
        for module in mine:
            del _owners[module]
            vars(module).update(_stripped(vars(module)))
            for mark in _MARKS:
                vars(module).pop(mark, None)
            for param in filter(shards.is_partitioned, module._parameters.values()):
                shards.is_gathered(param)
                shards.record(param).engine = None
                param.ds_active_sub_modules.clear()
                param.is_external_param = False
                vars(param).pop("ds_z3_leaf_module", None)
        for module in mine:
            runner.adopt(module)

    def end(self) -> None:
        """After `engine.destroy()`."""
        modules = [module for module in self.root.modules() if engine_of(module) is self]
        self.retire(modules)
        for param in shards.partitioned_in([list(module._parameters.values()) for module in modules]):
            param._z3_optimizer = shards.record(param).home = None

    def _own(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            runner.dismiss(module)
            _owners[module] = weakref.ref(self)
            for param in filter(shards.is_partitioned, module._parameters.values()):
                record = shards.record(param)
                record.engine = weakref.ref(self)
                if record.guard:
                    record.guard = record.guard.remove()

    def _hook(self, modules: list[nn.Module]) -> None:
        from deepspeed.runtime.zero import parameter_offload

        count = [max(vars(module).get("ds_id", 0) for module in self.root.modules())]
        for module in modules:
            count[0] += 1
            runner.dismiss(module)
            # DeepSpeed recurses, and a child may have its hooks already.
            with replaced(module, "children", list), replaced(module, "modules", [module].copy):
                parameter_offload._init_external_params(module)
                parameter_offload._inject_parameters(module, parameter_offload.ZeROOrderedDict)
                self.offload._register_deepspeed_module(module, count=count)


def engine_of(module: nn.Module) -> Engine | None:
    reference = _owners.get(module)
    return reference() if reference else None


def is_hooked(module: nn.Module) -> bool:
    return any(map(_is_engine_hook, module._forward_pre_hooks.values()))


def fetch_with(module: nn.Module, params: Iterable[Tensor]) -> None:
    """Have the engine fetch `params` for the backward of `module`. It cannot see a read of what is held already."""
    if is_hooked(module):
        module._external_params.update({id(param): param for param in params})


@contextmanager
def making_way(model: nn.Module) -> Iterator[None]:
    """Around a new engine's start: an earlier one's hooks would run twice, and would take its gradients."""
    params = shards.partitioned_in(model)
    trained = [id(param.ds_tensor) for param in params if param.requires_grad]
    if len(set(trained)) < len(trained):
        raise UnsupportedError(
            "an Embedding made by from_pretrained shares its shards with another trainable parameter, and DeepSpeed "
            "would keep the updates of only one.\nTie them instead: embedding.weight = other.weight."
        )
    modules = list(model.modules())
    for engine in {engine for module in modules if (engine := engine_of(module))}:
        engine.retire(modules)
    earlier = [(param, param._z3_optimizer) for param in params if writes.has_master(param)]
    yield
    taken = [(param, optimizer) for param, optimizer in earlier if param._z3_optimizer is not optimizer]
    for param, _ in taken:
        shards.record(param).home = None
    for optimizer in {optimizer for _, optimizer in taken}:
        for hook in optimizer._grad_acc_hooks:
            hook.remove()


def notice_partition(param: Tensor) -> None:
    """From now on this rank can serve `param`. Opens the channel, at a moment when all ranks are here."""
    transfer.channel_of(param)
    transfer.note_write()


def notice_addition(parent: nn.Module, member: Any) -> None:
    """`member`, a parameter or a module, is being set on `parent`."""
    if engine := engine_of(parent) if _owners else None:
        engine.changed = True
    elif shards.is_partitioned(member) or (isinstance(member, nn.Module) and runner.is_adopted(member)):
        adopt_unless_hooked(parent)


def adopt_unless_hooked(module: nn.Module) -> None:
    if "_forward_pre_hooks" in vars(module) and not is_hooked(module) and not engine_of(module):
        runner.adopt(module)


def adopt_tree(root: nn.Module) -> None:
    for module in root.modules():
        if shards.has_partitioned(module):
            adopt_unless_hooked(module)


def discover() -> list[Engine]:
    """Catch up with models and engines that were built while the plugin was not in force."""
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    found = [obj for obj in gc.get_objects() if issubclass(type(obj), nn.Module | DeepSpeedZeRoOffload)]
    engines = []
    for offload in found:
        if isinstance(offload, DeepSpeedZeRoOffload) and vars(offload).get("forward_hooks"):
            hook = offload.forward_hooks[-1]
            if hook.id in offload.module._forward_hooks:
                engines.append(vars(offload).get("_zero_patch") or Engine(offload))
                engines[-1].changed = True
    for module in found:
        if isinstance(module, nn.Module) and "_modules" in vars(module) and not isinstance(module, DeepSpeedEngine):
            params = shards.partitioned_in(module)
            for param in params:
                shards.record(param)
            if params:
                adopt_unless_hooked(module)
    return engines


@contextmanager
def unhooked(root: nn.Module) -> Iterator[None]:
    """Run `root` without its engine. The engine's trace and gathered set stay the same as on the other ranks."""
    with ExitStack() as stack:
        for module in root.modules():
            if is_hooked(module):
                state = vars(module)
                stripped = _stripped(state)
                stack.callback(state.update, {name: state[name] for name in stripped})
                state.update(stripped)
                runner.adopt(module)
                stack.callback(runner.dismiss, module)
        yield


def without_engine(state: dict[str, Any]) -> dict[str, Any]:
    """A module's `__dict__` for a copy, which would otherwise report to the original's engine."""
    if "pre_bwd_fn" not in state:
        return state
    return {name: value for name, value in (state | _stripped(state)).items() if name not in _MARKS}


def _stripped(state: dict[str, Any]) -> dict[str, Any]:
    tables = {
        table: type(state[table])((key, hook) for key, hook in state[table].items() if not _is_engine_hook(hook))
        for table in _HOOK_TABLES
    }
    return tables | {"_parameters": dict(state["_parameters"].items())}


def _is_engine_hook(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_HOOK_SOURCES)
