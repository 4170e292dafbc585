"""The ledger of patches: applies each once its target is imported, and undoes it exactly.

Wrappers are plain functions, not wrapt proxies: they land on `nn.Module` itself, where `deepcopy`, pickle, TorchScript
and Dynamo all look at them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import wrapt

from ds_peft_patch import settings
from ds_peft_patch.errors import warn_once

Function = TypeVar("Function", bound=Callable[..., Any])
Installer = Callable[[ModuleType], AbstractContextManager[Any]]


class PatchStatus(NamedTuple):
    state: str  # "applied", "pending", "skipped" or "failed"
    reason: str


@dataclass
class _Entry:
    """One change to one module. A named patch is made of one or more."""

    name: str
    module: str
    install: Installer
    undo: ExitStack | None = None
    failure: str = ""
    awaited: bool = False


class Ledger:
    def __init__(self) -> None:
        self.active = False
        self._entries: list[_Entry] = []
        self._skipped: set[str] = set()

    def add(self, name: str, module: str, install: Installer) -> None:
        self._entries.append(_Entry(name, module, install))
        if self.active:
            self._apply_on_import(self._entries[-1])

    def apply_all(self) -> None:
        if self.active:
            return
        self.active, self._skipped = True, settings.skipped()
        for entry in list(self._entries):
            self._apply_on_import(entry)

    def undo_all(self) -> None:
        self.active = False
        for entry in reversed(self._entries):
            if entry.undo:
                entry.undo.close()
            entry.undo, entry.failure = None, ""

    def status(self) -> dict[str, PatchStatus]:
        return {name: self.status_of(name) for name in dict.fromkeys(entry.name for entry in self._entries)}

    def status_of(self, name: str) -> PatchStatus:
        entries = [entry for entry in self._entries if entry.name == name]
        if not self.active:
            return PatchStatus("skipped", "DS_PEFT_PATCH=0" if settings.activation() is False else "disabled")
        if name in self._skipped:
            return PatchStatus("skipped", "named in DS_PEFT_PATCH_SKIP")
        if failures := [entry.failure for entry in entries if entry.failure]:
            return PatchStatus("failed", failures[0])
        done = ", ".join(dict.fromkeys(entry.module for entry in entries if entry.undo))
        waiting = ", ".join(dict.fromkeys(entry.module for entry in entries if not entry.undo))
        if not done:
            return PatchStatus("pending", f"waits for the import of {waiting}")
        return PatchStatus("applied", f"to {done}" + (f"; waits for the import of {waiting}" if waiting else ""))

    def _apply_on_import(self, entry: _Entry) -> None:
        if module := sys.modules.get(entry.module):
            self._apply(entry, module)
        elif not entry.awaited:  # A post-import hook cannot be withdrawn, so there is one and it checks again.
            entry.awaited = True
            wrapt.register_post_import_hook(functools.partial(self._apply, entry), entry.module)

    def _apply(self, entry: _Entry, module: ModuleType) -> None:
        if not self.active or entry.undo or entry.name in self._skipped:
            return
        undo = ExitStack()
        try:
            undo.enter_context(entry.install(module))
        except Exception as error:  # Whatever escapes here breaks the user's import.
            entry.failure = f"{entry.module} has changed ({type(error).__name__}: {error})"
            warn_once(f"patch {entry.name!r} is not in force: {self.status_of(entry.name).reason}.", entry.name)
        else:
            entry.undo = undo


ledger = Ledger()


def installer(name: str, module: str) -> Callable[[Function], Function]:
    """Declare a generator that changes `module`, yields, and changes it back."""

    def declare(generator: Function) -> Function:
        ledger.add(name, module, contextmanager(generator))
        return generator

    return declare


def patch(
    name: str, module: str, target: str, *, needs: tuple[str, ...] = (), aliases: bool = False
) -> Callable[[Function], Function]:
    """Declare `wrapper(original, *args, **kwargs)` for the dotted `target` in `module`.

    `needs` lists arguments that the target must still have. `aliases` also rebinds copies made by `from x import y`.
    """

    def declare(wrapper: Function) -> Function:
        def install(loaded: ModuleType) -> AbstractContextManager[Any]:
            *path, attribute = target.split(".")
            owner = functools.reduce(getattr, path, loaded)
            _require_arguments(getattr(owner, attribute), needs)
            return wrapped(owner, attribute, wrapper, aliases=aliases)

        ledger.add(name, module, install)
        return wrapper

    return declare


@contextmanager
def wrapped(owner: Any, attribute: str, wrapper: Callable[..., Any], *, aliases: bool = False) -> Iterator[None]:
    """Route calls of `owner.attribute` through `wrapper(original, *args, **kwargs)`."""
    found = getattr(owner, attribute)
    bound_to_class = isinstance(vars(owner).get(attribute), classmethod)
    original = found.__func__ if bound_to_class else found
    live = True

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if live else original(*args, **kwargs)

    try:
        with replaced(owner, attribute, classmethod(routed) if bound_to_class else routed):
            if aliases:
                _rebind(original, routed)
            yield
    finally:
        live = False  # It may stay reachable, in a closure or under another library's wrapper.
        if aliases:
            _rebind(routed, original)


@contextmanager
def replaced(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while. Whatever others have put over it meanwhile stays."""
    absent = object()
    before = vars(owner).get(attribute, absent)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        if vars(owner).get(attribute) is value:
            delattr(owner, attribute) if before is absent else setattr(owner, attribute, before)


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, defaults included, however the caller passed them."""
    import inspect

    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def _require_arguments(function: Callable[..., Any], names: tuple[str, ...]) -> None:
    import inspect

    present = list(inspect.signature(function).parameters) if names else []
    opaque = getattr(function, "__module__", "") == "deepspeed.utils.nvtx"  # This decorator hides the signature.
    if not opaque and (lost := [name for name in names if name not in present]):
        raise TypeError(f"{function.__qualname__} has no argument {lost[0]!r}")


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # getattr would wake lazy modules
            names.update({key: new for key, value in list(names.items()) if value is old})
