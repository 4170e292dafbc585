"""Putting a wrapper around a function of another library, and taking it off again exactly.

Wrappers are plain functions, not wrapt proxies: they land on `nn.Module` itself, where `deepcopy`, pickle, TorchScript
and Dynamo all look at them.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
Wrapper = Callable[..., object]  # called as wrapper(original, *args, **kwargs)
_UNDONE: weakref.WeakSet[Any] = weakref.WeakSet()


class _Parameter(NamedTuple):
    position: int  # sys.maxsize if it can only be passed by name
    default: object


class Call(Generic[T]):
    """One call of an upstream function that has not been made yet. Its arguments can be read and replaced by name."""

    __slots__ = ("args", "function", "kwargs")

    def __init__(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __call__(self, **changes: object) -> T:
        if not changes:
            return self.function(*self.args, **self.kwargs)
        args, kwargs, known = list(self.args), dict(self.kwargs), _parameters(self.function)
        for name, value in changes.items():
            if name in known and known[name].position < len(args):
                args[known[name].position] = value
            else:
                kwargs[name] = value
        return self.function(*args, **kwargs)

    def get(self, name: str) -> Any:
        """The argument however it was passed, or its default, or None."""
        if name in self.kwargs:
            return self.kwargs[name]
        position, default = _parameters(self.function).get(name, (sys.maxsize, None))
        return self.args[position] if position < len(self.args) else default


def as_wrapper(handler: Callable[..., object], target: Callable[..., object]) -> Wrapper:
    """Adapt `handler(call, first, /, named)`, which lists only those arguments of `target` that it wants.

    Raises TypeError if the target no longer has one of the named ones.
    """
    code = handler.__code__
    leading = max(code.co_posonlyargcount - 1, 0)
    names = code.co_varnames[leading + 1 : code.co_argcount]
    if lost := [name for name in names if name not in _parameters(target)]:
        raise TypeError(f"{target.__qualname__} has no argument {lost[0]!r}")

    def wrapper(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        call = Call(original, args, kwargs)
        return handler(call, *args[:leading], *map(call.get, names)) if leading or names else handler(call)

    return wrapper


def unless(condition: Callable[[], bool], wrapper: Wrapper) -> Wrapper:
    """While `condition` holds, calls go straight to the original. torch.compile can trace that way."""

    def gate(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return original(*args, **kwargs) if condition() else wrapper(original, *args, **kwargs)

    return gate


def function_at(owner: object, attribute: str) -> Callable[..., object]:
    """The function itself, also where it is a class method."""
    found = getattr(owner, attribute)
    return found.__func__ if isinstance(vars(owner).get(attribute), classmethod) else found


@contextmanager
def wrapped(owner: object, attribute: str, wrapper: Wrapper, *, aliases: bool = False) -> Iterator[None]:
    """Route calls of `owner.attribute` through `wrapper`. `aliases` also rebinds copies made by `from x import y`."""
    original, live = function_at(owner, attribute), True
    bound_to_class = isinstance(vars(owner).get(attribute), classmethod)

    @functools.wraps(original)
    def routed(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs) if live else original(*args, **kwargs)

    try:
        with replaced(owner, attribute, classmethod(routed) if bound_to_class else routed):
            if aliases:
                _rebind(original, routed)
            yield
    finally:
        live = False  # It may stay reachable, in a closure or under another library's wrapper.
        _UNDONE.add(routed)
        while (below := vars(owner).get(attribute)) and below in _UNDONE:  # ours, taken off out of turn
            setattr(owner, attribute, below.__wrapped__)
        if aliases:
            _rebind(routed, original)


@contextmanager
def wrapped_in_subclasses(
    root: type, attribute: str, handler: Callable[..., object], rescan: tuple[object, str]
) -> Iterator[None]:
    """Wrap a method wherever `root` or a subclass defines it. Calls of `rescan` bring in subclasses defined since.

    `__init_subclass__` cannot do that for modules: zero.Init replaces `nn.Module`'s by one that calls no other.
    """
    covered: set[type] = set()

    def cover() -> None:
        for cls in definers(root, attribute) - covered:
            covered.add(cls)
            stack.enter_context(wrapped(cls, attribute, as_wrapper(handler, function_at(cls, attribute))))

    def cover_around(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        cover()
        try:
            return original(*args, **kwargs)
        finally:
            cover()

    with ExitStack() as stack, wrapped(*rescan, cover_around):
        cover()
        yield


@contextmanager
def replaced(owner: object, attribute: str, value: object) -> Iterator[None]:
    """Set an attribute for a while. Whatever others have put over it meanwhile stays."""
    absent = object()
    before = vars(owner).get(attribute, absent)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        if vars(owner).get(attribute) is value:
            delattr(owner, attribute) if before is absent else setattr(owner, attribute, before)


def definers(cls: type, attribute: str) -> set[type]:
    """Of `cls` and all its subclasses, those that define `attribute`."""
    own = {cls} if attribute in vars(cls) else set()
    subclasses: list[type] = cls.__subclasses__()
    return own.union(*(definers(subclass, attribute) for subclass in subclasses))


@functools.lru_cache(maxsize=512)
def _parameters(function: Callable[..., object]) -> dict[str, _Parameter]:
    import inspect  # Here, because it would double the time of importing the plugin.

    function = inspect.unwrap(function)
    if getattr(function, "__module__", "") == "deepspeed.utils.nvtx":  # Its decorator does not set __wrapped__.
        return _parameters(inspect.getclosurevars(function).nonlocals["func"])
    return {
        name: _Parameter(
            sys.maxsize if parameter.kind is parameter.KEYWORD_ONLY else position,
            None if parameter.default is parameter.empty else parameter.default,
        )
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # getattr would wake lazy modules
            if id(old) in map(id, list(names.values())):
                names.update({key: new for key, value in list(names.items()) if value is old})
