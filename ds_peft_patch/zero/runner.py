"""Runs partitioned modules that no engine has hooked.

An adopted module's forward opens a frame, which holds its weights until it returns. A weight that is read from
elsewhere, as parents read their children's, joins the innermost frame. Both ways in are wrapped on the instance: PEFT
calls `forward` directly, and kernel libraries replace it.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.architectures import registry
from ds_peft_patch.zero import reads, saved, shards, transfer

enabled = False  # whether the engineless_forward patch is in force
_adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Running(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.weights: dict[int, list[Tensor]] = {}


_running = _Running()


class _Frame(ExitStack):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.owner = module, type(module).__name__
        self.params: set[int] = set()
        inherited = _running.frames[-1].block_names if _running.frames else frozenset()
        declared = vars(module).get("_no_split_modules") or getattr(type(module), "_no_split_modules", None)
        self.block_names: frozenset[str] = inherited.union(declared) if declared else inherited

    def hold(self, params: Iterable[Any]) -> None:
        new = [p for p in params if shards.is_partitioned(p) and not any(id(p) in f.params for f in _running.frames)]
        if not new:
            return
        new = shards.partitioned_in(new)
        if any(map(shards.is_missing, new)):
            transfer.channel_of(new[0]).peers_may_read = True
        self.enter_context(reads.held(new, f"running {self.owner}", commits=None))
        for param in new:
            self.params.add(id(param))
            saved.guard(param, self.owner)
            storage = param.untyped_storage()._cdata
            _running.weights.setdefault(storage, []).append(param)
            self.callback(_forget_storage, storage)

    def outliving(self, output: Any) -> Any:
        """A parameter that the module returns is about to be emptied; a view of it is not."""
        if isinstance(output, Tensor):
            return output.view(output.shape) if id(output) in self.params else output
        if type(output) in (tuple, list):
            return type(output)(map(self.outliving, output))
        if isinstance(output, dict):
            for key in [key for key, value in output.items() if id(value) in self.params]:
                output[key] = self.outliving(output[key])
        return output


class LazyParameters(dict[str, Any]):
    """An adopted module's `_parameters`."""

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        if torch.compiler.is_compiling():
            return param
        if _running.frames:
            _running.frames[-1].hold([param])
        elif torch._C._current_graph_task_id() != -1 and shards.is_missing(param):
            return saved.for_recomputation(param)
        return param

    def __reduce__(self) -> Any:  # Copies and pickles are plain; `copies` adopts a copy that is partitioned.
        return dict, (), None, None, iter(self.items())


def is_adopted(module: nn.Module) -> bool:
    return type(vars(module).get("_parameters")) is LazyParameters


def adopt(module: nn.Module) -> None:
    if not enabled or is_adopted(module):
        return
    vars(module)["_parameters"] = LazyParameters(module._parameters.items())
    _adopted.add(module)
    vars(module).setdefault("_call_impl", MethodType(_call_impl, module))
    cls: Any = type(module)
    if framed := _framed_forward(cls):  # Containers have no forward.
        vars(module).setdefault("forward", MethodType(framed, module))


def adopt_if_partitioned(module: nn.Module) -> None:
    """For a module whose children have been seen to already."""
    children = (child for child in module._modules.values() if child is not None)
    if any(map(shards.is_partitioned, module._parameters.values())) or any(map(is_adopted, children)):
        adopt(module)


def dismiss(module: nn.Module) -> None:
    if is_adopted(module):
        vars(module)["_parameters"] = dict(module._parameters.items())
    for name in ("forward", "_call_impl"):
        method: Any = vars(module).get(name)
        if getattr(method, "__func__", None) in _FRAMED and method.__self__ is module:
            del vars(module)[name]
    _adopted.discard(module)


def dismiss_all() -> None:
    for module in list(_adopted):
        dismiss(module)


def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _enter(type(module)._call_impl, module, args, kwargs)


_FRAMED: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet([_call_impl])


@functools.cache
def _framed_forward(cls: type[nn.Module]) -> Callable[..., Any] | None:
    declared = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    if declared is nn.Module.forward or not callable(declared) or isinstance(declared, staticmethod):
        return None

    @functools.wraps(declared)  # Trainer and generate read the signature.
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _enter(type(module).forward, module, args, kwargs)

    forward.__name__ = "forward"  # A bound method is pickled by this name.
    _FRAMED.add(forward)
    return forward


def _enter(method: Callable[..., Any], module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_enter)(method, module, args, kwargs)
    if not is_adopted(module) or (_running.frames and _running.frames[-1].module is module):
        return method(module, *args, **kwargs)
    return _run(method, module, args, kwargs)


def _run(method: Callable[..., Any], module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _Frame(module) as frame:
        frame.enter_context(saved.by_reference(_running.weights, outermost=not _running.frames))
        _running.frames.append(frame)
        frame.callback(_running.frames.pop)
        unit = module.modules() if _is_block(module, frame.block_names) else [module]
        frame.hold(param for part in unit if is_adopted(part) for param in _eager_parameters(part))
        output = method(module, *args, **kwargs)
        return frame.outliving(output) if frame.params else output


def _is_block(module: nn.Module, declared: frozenset[str]) -> bool:
    if registry.is_block(type(module)):
        return True
    # Models declare whole towers and all their experts as well, which are too large to gather at once.
    return type(module).__name__ in declared and not any(isinstance(m, nn.ModuleList) for m in module.modules())


def _eager_parameters(module: nn.Module) -> list[Any]:
    """All but a table, of which a lookup needs only some rows."""
    is_table = isinstance(module, nn.Embedding)
    return [param for name, param in module._parameters.items() if not (is_table and name == "weight")]


def _forget_storage(storage: int) -> None:
    _running.weights[storage].pop()
    if not _running.weights[storage]:
        del _running.weights[storage]
