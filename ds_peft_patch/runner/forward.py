"""Runs partitioned modules that no engine has hooked.

An adopted module's forward opens a frame, which holds its weights until it returns. A weight that is read from
elsewhere, as parents read their children's, joins the innermost frame. Both ways in are wrapped on the instance: PEFT
calls `forward` directly, and kernel libraries replace it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType

import torch
from torch import Tensor, nn

from ds_peft_patch.architectures import registry
from ds_peft_patch.ranks.stacks import in_backward
from ds_peft_patch.runner import backward
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import pointers
from ds_peft_patch.weights import gather, transfer, write
from ds_peft_patch.weights.finding import sharded, sharded_among
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import replaced

Method = Callable[..., object]


class Frame(ExitStack):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.owner = module, type(module).__name__
        self.weights: set[ShardedParam] = set()
        frames = runtime.thread.frames
        inherited = frames[-1].block_names if frames else frozenset()
        declared = vars(module).get("_no_split_modules") or getattr(type(module), "_no_split_modules", None)
        self.block_names: frozenset[str] = inherited.union(declared) if declared else inherited

    def hold(self, params: Iterable[Tensor | None]) -> None:
        frames, storages = runtime.thread.frames, runtime.thread.held_storages
        new = [weight for weight in sharded_among(params) if not any(weight in frame.weights for frame in frames)]
        if not new:
            return
        if not all(weight.is_gathered for weight in new):
            transfer.channel_of(new[0]).peers_may_read = True
        self.enter_context(gather.held(new, f"running {self.owner}", stores=None))
        self.callback(write.keep_changes, [w for w in new if not w.contexts], f"changing a weight inside {self.owner}")
        for weight in new:
            self.weights.add(weight)
            weight.guard(self.owner)
            storage = weight.data.untyped_storage()._cdata
            storages.setdefault(storage, []).append(weight)
            self.callback(_forget_storage, storage)

    def outliving(self, output: object) -> object:
        """A parameter that the module returns is about to be emptied; a view of it is not."""
        if isinstance(output, Tensor):
            return output.view(output.shape) if sharded(output) in self.weights else output
        if isinstance(output, tuple | list) and type(output) in (tuple, list):
            return type(output)(map(self.outliving, output))
        if isinstance(output, dict):
            for key in [key for key, value in output.items() if sharded(value) in self.weights]:
                output[key] = self.outliving(output[key])
        return output


class LazyParameters(dict[str, "nn.Parameter | None"]):
    """An adopted module's `_parameters`."""

    def __getitem__(self, name: str) -> nn.Parameter | None:
        param = super().__getitem__(name)
        if torch.compiler.is_compiling():
            return param
        if frames := runtime.thread.frames:
            frames[-1].hold([param])
        elif in_backward() and (weight := sharded(param)) and not weight.is_gathered:
            return backward.for_recomputation(weight)
        return param

    def __reduce__(self) -> tuple[object, ...]:  # Copies and pickles are plain; one that is partitioned is adopted.
        return dict, (), None, None, iter(self.items())


@contextmanager
def adopting() -> Iterator[None]:
    """While this is open, modules can be adopted."""
    try:
        with replaced(runtime, "adopting", True):
            yield
    finally:
        runtime.restore_modules()


def is_adopted(module: nn.Module) -> bool:
    return type(vars(module).get("_parameters")) is LazyParameters


def adopt(module: nn.Module) -> None:
    if not runtime.adopting or is_adopted(module):
        return
    vars(module)["_parameters"] = LazyParameters(module._parameters.items())
    runtime.altered[module] = dismiss
    vars(module).setdefault("_call_impl", MethodType(_call_impl, module))
    if framed := _framed_forward(module.__class__):  # Containers have no forward.
        vars(module).setdefault("forward", MethodType(framed, module))


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Adopt for a while a module that is an engine's."""
    restore = runtime.altered.get(module)
    adopt(module)
    try:
        yield
    finally:
        dismiss(module)
        if restore:
            runtime.altered[module] = restore


def adopt_if_partitioned(module: nn.Module) -> None:
    """For a module whose children have been seen to already."""
    children = (child for child in module._modules.values() if child is not None)
    if sharded_among(module._parameters.values()) or any(map(is_adopted, children)):
        adopt(module)


def dismiss(module: nn.Module) -> None:
    if is_adopted(module):
        vars(module)["_parameters"] = dict(module._parameters.items())
    for name in ("forward", "_call_impl"):
        method = vars(module).get(name)
        # By its globals: functools.wraps gives a forward the module and the name of the one that it wraps.
        ours = isinstance(method, MethodType) and getattr(method.__func__, "__globals__", None) is globals()
        if ours and vars(module)[name].__self__ is module:
            del vars(module)[name]
    if runtime.altered.get(module) is dismiss:
        del runtime.altered[module]


def _call_impl(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return _enter(type(module)._call_impl, module, args, kwargs)


@functools.cache
def _framed_forward(cls: type[nn.Module]) -> Method | None:
    declared = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    if declared is nn.Module.forward or not callable(declared) or isinstance(declared, staticmethod):
        return None

    @functools.wraps(declared)  # Trainer and generate read the signature.
    def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return _enter(type(module).forward, module, args, kwargs)

    forward.__name__ = "forward"  # A bound method is pickled by this name.
    return forward


def _enter(method: Method, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> object:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_enter)(method, module, args, kwargs)
    frames = runtime.thread.frames
    if not is_adopted(module) or (frames and frames[-1].module is module):
        return method(module, *args, **kwargs)
    if not frames:
        pointers.expire()
    with Frame(module) as frame:
        frame.enter_context(backward.saving_by_reference(outermost=not frames))
        frames.append(frame)
        frame.callback(frames.pop)
        unit = module.modules() if _is_block(module, frame.block_names) else [module]
        frame.hold(param for part in unit if is_adopted(part) for param in _eager_parameters(part))
        output = method(module, *args, **kwargs)
        return frame.outliving(output) if frame.weights else output


def _is_block(module: nn.Module, declared: frozenset[str]) -> bool:
    if registry.is_block(type(module)):
        return True
    # Models declare whole towers and all their experts as well, which are too large to gather at once.
    return type(module).__name__ in declared and not any(isinstance(m, nn.ModuleList) for m in module.modules())


def _eager_parameters(module: nn.Module) -> list[nn.Parameter | None]:
    """All but a table, of which a lookup needs only some rows."""
    is_table = isinstance(module, nn.Embedding)
    return [param for name, param in module._parameters.items() if not (is_table and name == "weight")]


def _forget_storage(storage: int) -> None:
    storages = runtime.thread.held_storages
    storages[storage].pop()
    if not storages[storage]:
        del storages[storage]
