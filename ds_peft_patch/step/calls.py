"""Taking over the calls of particular modules. It is done on the instance, so no other module pays for it."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

Method = Callable[..., object]
Handler = Callable[[Method, nn.Module, tuple[Any, ...], dict[str, Any]], object]


class Route:
    """Sends calls to `handler(method, module, args, kwargs)`, where `method` runs the module with its hooks."""

    def __init__(self, handler: Handler) -> None:
        def _call_impl(module: nn.Module, /, *args: object, **kwargs: object) -> object:  # pickled by this name
            return handler(type(module)._call_impl, module, args, kwargs)

        self._function = _call_impl

    def attach(self, module: nn.Module) -> None:
        vars(module).setdefault("_call_impl", MethodType(self._function, module))

    def detach(self, module: nn.Module) -> None:
        if getattr(vars(module).get("_call_impl"), "__func__", None) is self._function:
            del vars(module)["_call_impl"]


def is_callable(module: nn.Module) -> bool:
    """Containers are not."""
    return type(module).forward is not nn.Module.forward


def is_model(module: nn.Module) -> bool:
    """Whether it is a whole model of transformers, diffusers or PEFT."""
    return hasattr(type(module), "save_pretrained")
