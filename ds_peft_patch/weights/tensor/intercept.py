"""Putting a weight's behaviour on its parameter.

A weight that is in use (an engine runs its module, or code has asked for it to be gathered) is an ordinary parameter,
so the forward pays nothing, and writes to it are looked for when the use ends. At all other times the parameter's class
is a subclass with `__torch_function__`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from ds_peft_patch.patches import TRUE_WEIGHTS
from ds_peft_patch.upstream import INIT
from ds_peft_patch.weights import storing, streams, write
from ds_peft_patch.weights.alias import Alias, Intercepted
from ds_peft_patch.weights.finding import users_of, weights_among
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.state import Weights, thread
from ds_peft_patch.weights.tensor import autograd, callers, export, operations, rebinding, whole
from ds_peft_patch.weights.weight import PIN, Hold, Weight, placeholders, released_on_error, shows_placeholders
from ds_peft_patch.wrapping import Call, replaced, wrapped

_DATA = torch._C.TensorBase.data
_MOST_TRACKED = 64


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

    __slots__ = ("_seen", "in_use", "intercepting", "ordinary", "tracked", "version", "weight")

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight.users)
        self.weight = weight
        self.ordinary: type[nn.Parameter] = type(weight.param)  # the parameter's own class
        self.in_use = True  # whether the parameter has its own class now
        self.intercepting = _subclass(cast(Any, self.ordinary))
        self.tracked: list[Tensor] = []
        self.version = self._seen = 0  # torch's counts of writes, when the whole copy last matched the shard
        self.written = False
        weight.interceptor = weight.param.ds_active_sub_modules = self
        weight.placeholder = None
        self.refresh()
        weight.guard_placeholder()

    def add(self, module: int) -> None:
        set.add(self, module)
        if not self.in_use and module != PIN:
            thread.arriving.append(self)  # Until it is whole, a signal handler or a thread may still look.

    def discard(self, module: object) -> None:
        set.discard(self, module)
        if module != PIN:
            self.end_all_gather()

    def clear(self) -> None:
        set.clear(self)
        self.end_all_gather()

    def end_all_gather(self) -> None:
        """Nothing but the weight's release, or an engine's being done with it, ends a `param.all_gather()`."""
        if Hold.ALL_GATHER in self.weight.holds:
            self.weight.holds.remove(Hold.ALL_GATHER)
        self.refresh()

    def refresh(self) -> None:
        """Call when the weight is taken into use or leaves it."""
        weight = self.weight
        if (self or weight.holds) and weight.is_whole:
            if not self.in_use:
                self._begin_use()
        elif self.in_use:
            try:
                if self.written or weight.merged:
                    write.keep_changes([weight], "changing a weight inside a forward")
            finally:
                self._end_use()

    @property
    def written(self) -> bool:
        return self.in_use and (self.weight.param._version != self.version or self._tracked_versions() != self._seen)

    @written.setter
    def written(self, value: bool) -> None:
        self._seen = self._tracked_versions()
        with raw():
            self.version = -1 if value else self.weight.param._version

    def tracked_data(self) -> Tensor:
        """The whole copy, for code whose writes count as `written`. Each `.data` has its own counter, so is kept."""
        data = self.weight.data
        if len(self.tracked) == _MOST_TRACKED:
            self.tracked.clear()
            self.written = True  # At worst, that stores the same values again.
        if not data.is_inference():
            self.tracked.append(data)
        return data

    def uninstall(self) -> None:
        weight = self.weight
        weight.holds[:] = [hold for hold in weight.holds if hold is not Hold.ALL_GATHER]
        weight.param.__class__, weight.param.ds_active_sub_modules, weight.interceptor = self.ordinary, set(self), None
        weight.unguard_placeholder()

    def _begin_use(self) -> None:
        param = self.weight.param
        param.__class__ = self.ordinary
        self.in_use, self.version, self._seen = True, param._version, 0

    def _end_use(self) -> None:
        self.in_use, self.tracked, self._seen = False, [], 0
        self.weight.param.__class__ = self.intercepting

    def _tracked_versions(self) -> int:
        return sum([tensor._version for tensor in self.tracked]) if self.tracked else 0


@TRUE_WEIGHTS.installs("torch", uses=["autograd.function._SingleLevelFunction", "_C._set_throw_on_mutable_data_ptr"])
@contextmanager
def _answering_for_whole_weights() -> Iterator[None]:
    weights = Weights.current
    with (
        replaced(weights, "intercept", Interceptor),
        replaced(nn.Parameter, "data", property(_get_data, _set_data)),
        wrapped(nn.Parameter, "__new__", _new_parameter),
        # Function.apply ends up here, also through references to it that were taken earlier.
        replaced(torch.autograd.function._SingleLevelFunction, "apply", classmethod(_apply)),
    ):
        try:
            for weight in list(weights.by_id.values()):
                Interceptor(weight)
            yield
        finally:
            weights.exposed.clear()
            for weight in list(weights.by_id.values()):
                weight.recent, weight.addresses = {}, None
                if weight.interceptor is not None:
                    weight.interceptor.uninstall()


@contextmanager
def gathering(params: Sequence[nn.Parameter]) -> Iterator[None]:
    """Around DeepSpeed's gather. Code that calls `param.all_gather()` goes on to treat the parameter as its own."""
    weights = [interceptor.weight for interceptor in _interceptors(params)]
    with released_on_error(weights):
        yield
    if weights and not shows_placeholders() and callers.gathers_by_hand():
        for weight in weights:
            if Hold.ALL_GATHER not in weight.holds:
                weight.hold(Hold.ALL_GATHER)


@TRUE_WEIGHTS.wraps(f"{INIT}._partition")
def _release(call: Call[None], param_list: list[nn.Parameter], has_been_updated: bool) -> None:
    """DeepSpeed drops what was written to the whole copy, or else stores it in the shard but not in the master."""
    interceptors = _interceptors(param_list)
    by_hand = [interceptor for interceptor in interceptors if Hold.ALL_GATHER in interceptor.weight.holds]
    if not has_been_updated:  # An engine also releases weights in the middle of a GatheredParameters.
        write.keep_read_only_changes([each.weight for each in interceptors if each.weight.holds])
    for interceptor in by_hand:
        interceptor.written, interceptor.weight.merged = False, None
        interceptor.end_all_gather()
    with streams.changing_shards() if has_been_updated else nullcontext(), raw():
        call()
        for interceptor in by_hand if has_been_updated else ():
            if interceptor.weight.is_plain:
                storing.shard_changed(interceptor.weight, keep_precision=True)
    for interceptor in interceptors:
        if (weight := interceptor.weight).parked_from:  # DeepSpeed has left a placeholder on the device.
            weight.data = weight.data.cpu()
        weight.guard_placeholder()
        if interceptor.in_use:
            interceptor.refresh()
        if has_been_updated:
            weight.note_change()


@TRUE_WEIGHTS.wraps("torch:nn.RNNBase.flatten_parameters")
def _flatten_nothing(call: Call[None], module: nn.RNNBase, /) -> None:
    """On a GPU this would gather a recurrent layer's weights. It leaves placeholders alone, as they share a pointer."""
    with placeholders(weights_among(module._parameters.values())):
        call()


def after_fetch() -> None:
    """The weights that an engine has taken into use are whole now."""
    arriving = thread.arriving
    while arriving:
        arriving.pop().refresh()


def _interceptors(params: Sequence[nn.Parameter]) -> list[Interceptor]:
    return [users for param in params if type(users := users_of(param)) is Interceptor]


def _in_use(param: nn.Parameter) -> Interceptor | None:
    weight = param.__dict__.get("_zero_patch")
    if weight is None or weight.param is not param or shows_placeholders():
        return None
    return weight.interceptor if weight.interceptor is not None and weight.interceptor.in_use else None


def _wants_values(tensor: Intercepted) -> bool:
    return isinstance(tensor, Alias) or not (shows_placeholders() or callers.is_deepspeed())


def _get_data(param: nn.Parameter) -> Tensor:
    return _DATA.__get__(param) if (interceptor := _in_use(param)) is None else interceptor.tracked_data()


def _set_data(param: nn.Parameter, value: Tensor) -> None:
    if isinstance(value, Intercepted) and not isinstance(param, Intercepted) and _wants_values(value):
        value = whole.values_of(value)
    if (interceptor := _in_use(param)) is not None and not callers.is_deepspeed():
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
    return new(cls, whole.values_of(data), requires_grad)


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
