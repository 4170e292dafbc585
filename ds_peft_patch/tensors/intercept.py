"""Putting a weight's behaviour on its parameter.

A weight that is in use (an engine runs its module, or code has asked for it to be gathered) is an ordinary parameter,
so the forward pays nothing, and writes to it are looked for when the use ends. At all other times the parameter's class
is a subclass with `__torch_function__`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import autograd, callers, export, operations, rebinding, whole
from ds_peft_patch.weights import streams, write
from ds_peft_patch.weights.alias import Alias, Intercepted
from ds_peft_patch.weights.finding import sharded, users_of
from ds_peft_patch.weights.param import PIN, ShardedParam, raw, released_on_error, seeing_placeholders
from ds_peft_patch.wrapping import Call, T, replaced, wrapped

_DATA = torch._C.TensorBase.data
_is_watching = torch._C._is_torch_function_enabled  # False inside `raw`
_MOST_LENT = 64


def _torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return operations.on_function(func, args, kwargs or {})


class PartitionedTensor(Alias):
    __torch_function__: Any = classmethod(_torch_function)
    __reduce_ex__ = export.reduce
    __deepcopy__ = export.deepcopy
    __repr__ = export.describe

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operations.on_operator(func, args, kwargs or {})

    def __copy__(self) -> Tensor:
        return self.detach()


class Interceptor(set[int]):
    """Takes the place of the weight's set of users, and so learns when an engine starts and stops using it."""

    def __init__(self, weight: ShardedParam) -> None:
        super().__init__(weight.users)
        self.weight = weight
        self.ordinary: type[nn.Parameter] = type(weight.param)
        self.by_hand = False  # gathered by `param.all_gather()`
        self.in_use = True
        self._lazy = _subclass(cast(Any, self.ordinary))
        self._lent: list[Tensor] = []
        self.written = False
        weight.interceptor = weight.users = self
        self.refresh()
        weight.guard_placeholder()

    def add(self, module: int) -> None:
        set.add(self, module)
        if not self.in_use:
            runtime.thread.arriving.append(self)  # Until it is whole, a signal handler or a thread may still look.

    def discard(self, module: object) -> None:
        set.discard(self, module)
        self.by_hand = self.by_hand and module == PIN
        self.refresh()

    def clear(self) -> None:
        set.clear(self)
        self.by_hand = False
        self.refresh()

    def refresh(self) -> None:
        weight = self.weight
        if (self or weight.holds or weight.contexts or self.by_hand) and weight.has_copy:
            if not self.in_use:
                self._begin_use()
        elif self.in_use:
            try:
                if self.written:
                    write.keep_changes([weight], "changing a weight inside a forward, or after all_gather()")
            finally:
                self.in_use, self._lent = False, []
                weight.param.__class__ = self._lazy

    @property
    def written(self) -> bool:
        if not self.in_use:
            return False
        return self._written or self.weight.param._version != self._version or self._lent_versions() != self._seen

    @written.setter
    def written(self, value: bool) -> None:
        self._written, self._seen = value, self._lent_versions()
        with raw():
            self._version = self.weight.param._version

    def lend(self) -> Tensor:
        """Each `.data` has a version counter of its own, so each is kept to be asked."""
        data = self.weight.data
        if len(self._lent) == _MOST_LENT:
            self._lent.clear()
            self.written = True  # At worst, that stores the same values again.
        if not data.is_inference():
            self._lent.append(data)
        return data

    def uninstall(self) -> None:
        weight = self.weight
        weight.param.__class__, weight.users, weight.interceptor = self.ordinary, set(self), None
        weight.unguard_placeholder()

    def _begin_use(self) -> None:
        param = self.weight.param
        param.__class__ = self.ordinary
        self.in_use, self._written, self._version, self._seen = True, False, param._version, 0

    def _lent_versions(self) -> int:
        return sum(tensor._version for tensor in self._lent) if self._lent else 0


@contextmanager
def intercepting() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(runtime.restore_weights)
        stack.enter_context(replaced(runtime, "intercept", Interceptor))
        stack.enter_context(replaced(nn.Parameter, "data", property(_get_data, _set_data)))
        stack.enter_context(rebinding.refusing_aliases_as_data())
        stack.enter_context(wrapped(nn.Parameter, "__new__", _new_parameter))
        # Function.apply ends up here, also through references to it that were taken earlier.
        stack.enter_context(replaced(torch.autograd.function._SingleLevelFunction, "apply", classmethod(_apply)))
        for weight in list(runtime.weights.values()):
            Interceptor(weight)
        yield


def after_partitioning(call: Call[None], param: nn.Parameter) -> None:
    call()
    sharded(param)


def after_gather(call: Call[T], params: Sequence[nn.Parameter]) -> T:
    """Code that calls `param.all_gather()` goes on to treat the parameter as its own."""
    interceptors = _interceptors(params)
    with released_on_error([interceptor.weight for interceptor in interceptors]):
        result = call()
    if _is_watching() and callers.gathers_by_hand():
        for interceptor in interceptors:
            interceptor.by_hand = True
            interceptor.refresh()
    return result


def around_release(call: Call[None], params: Sequence[nn.Parameter], has_been_updated: bool) -> None:
    interceptors, by_hand = _interceptors(params), []
    for interceptor in interceptors:
        if interceptor.by_hand:
            by_hand.append(interceptor)
            interceptor.by_hand, interceptor.written = False, interceptor.written and not has_been_updated
            interceptor.refresh()
    if has_been_updated:
        streams.await_reads()
    with raw():
        call()
    for interceptor in interceptors:
        if interceptor.weight.parked_from:  # DeepSpeed has gathered it on the device, and left a placeholder there.
            interceptor.weight.data = interceptor.weight.data.cpu()
        interceptor.weight.guard_placeholder()
        if interceptor.in_use:
            interceptor.refresh()
    if has_been_updated:
        for interceptor in interceptors:
            interceptor.weight.changes += 1
        for interceptor in by_hand:
            if interceptor.weight.is_plain:
                interceptor.weight.shard_changed(keep_precision=True)
        streams.note_write()


def unwatched(call: Call[T]) -> T:
    """For DeepSpeed's busiest code, where looking at the caller of each access would cost too much."""
    with raw():
        result = call()
    arriving = runtime.thread.arriving
    while arriving:
        arriving.pop().refresh()
    return result


def with_placeholders(call: Call[T]) -> T:
    with seeing_placeholders():
        return call()


def _interceptors(params: Sequence[nn.Parameter]) -> list[Interceptor]:
    return [users for param in params if type(users := users_of(param)) is Interceptor]


def _in_use(param: nn.Parameter) -> Interceptor | None:
    weight = param.__dict__.get("_zero_patch")
    if weight is None or weight.param is not param or not _is_watching():
        return None
    return weight.interceptor if weight.interceptor is not None and weight.interceptor.in_use else None


def _wants_values(tensor: Intercepted) -> bool:
    return isinstance(tensor, Alias) or (_is_watching() and not callers.sees_placeholders())


def _get_data(param: nn.Parameter) -> Tensor:
    return _DATA.__get__(param) if (interceptor := _in_use(param)) is None else interceptor.lend()


def _set_data(param: nn.Parameter, value: Tensor) -> None:
    if isinstance(value, Intercepted) and not isinstance(param, Intercepted) and _wants_values(value):
        value = whole.plain(value)
    if (interceptor := _in_use(param)) is not None and not callers.sees_placeholders():
        with raw():
            if not param.is_set_to(value):
                interceptor.written = True
    _DATA.__set__(param, value)


def _new_parameter(new: Callable[..., nn.Parameter], cls: type[nn.Parameter], *args: Any, **kwargs: Any) -> Any:
    data: Any = args[0] if args else kwargs.get("data")
    if not issubclass(type(data), Intercepted):
        return new(cls, *args, **kwargs)
    requires_grad = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    if not _wants_values(data):
        return new(cls, data.data, requires_grad)
    if cls is nn.Parameter:
        return rebinding.new_parameter(data, requires_grad)
    return new(cls, whole.plain(data), requires_grad)


def _apply(cls: type[torch.autograd.Function], *args: Any, **kwargs: Any) -> Any:
    apply = super(torch.autograd.function._SingleLevelFunction, cls).apply
    for arg in args:
        if isinstance(arg, Intercepted) and cls is not autograd.Connect and _wants_values(arg):
            return whole.apply_function(apply, args, kwargs)
    return apply(*args, **kwargs)


def _set(param: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
    """torch does not pass this one to `__torch_function__`, and would change only the placeholder."""
    if len(args) == 1 and isinstance(args[0], Tensor) and args[0].shape == param.shape:
        return operations.on_function(Tensor.set_, (param, *args), kwargs)
    return Tensor.set_(param, *args, **kwargs)


@functools.cache
def _subclass(cls: Any) -> type:
    """It has the same name, and calling it makes an ordinary one: libraries rebuild a parameter by `type(p)(...)`."""
    members = {
        "__module__": cls.__module__,
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__torch_function__": classmethod(_torch_function),
        "__reduce_ex__": export.reduce,
        "set_": _set,
        "__copy__": lambda param: rebinding.new_parameter(param, param.requires_grad),
    }
    return type(cls)(cls.__name__, (Intercepted, cls), members)
