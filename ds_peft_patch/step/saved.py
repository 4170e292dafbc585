"""Backward gathers each weight again. Autograd would keep them all from the forward, as it saves views of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.multiprocessing.reductions import StorageWeakRef

from ds_peft_patch.patches import CORE
from ds_peft_patch.step.state import Models, thread
from ds_peft_patch.weights import State, Weight, gather, placeholders, weight_of
from ds_peft_patch.wrapping import replaced, wrapped

Reader = Callable[[Weight], Tensor]  # gives the whole of a weight in backward
_HookPair = tuple[Callable[[Tensor], object], Callable[[object], Tensor]]
_ORDINARY = (Tensor, nn.Parameter)
_NOT_USERS = ("ds_", "_z")  # With these attributes or its methods, DeepSpeed would take a copy for a released weight.
_HAS_STORAGE, _STORAGE_OF = torch._C._has_storage, torch._C._storage_address
_TOP_HOOKS = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from torch 2.8


class Place(NamedTuple):
    """Where in its storage a whole weight lies."""

    weight: Weight
    start: int
    dtype: torch.dtype
    read: Reader


class _WeightView(tuple[Place, torch.Size, tuple[int, ...], int]):
    """With its size, stride and offset. A step makes thousands, and a named tuple is slow to make."""

    __slots__ = ()


class _Kept(tuple[Tensor, int]):
    """With its version."""

    __slots__ = ()


class _Hooks:
    """Saves a view of a whole weight by reference, and leaves all else to the hooks that were in force."""

    def __init__(self, outer: _HookPair | None, watched: dict[int, list[Place]]) -> None:
        """`watched` is by the address of a storage."""
        self.outer, self.watched = outer, watched

    def pack(self, tensor: Tensor) -> object:
        if (kind := type(tensor)) in _ORDINARY and _HAS_STORAGE(tensor):
            for place in self.watched.get(_STORAGE_OF(tensor), ()):
                offset = tensor.storage_offset() - place.start
                if tensor.dtype is place.dtype and 0 <= offset < place.weight.numel:
                    return _WeightView((place, tensor.size(), tensor.stride(), offset))
        if self.outer:
            return self.outer[0](tensor)
        # An engine's parameter must stay itself, to be emptied and refilled. Others would form a reference cycle.
        return _Kept((tensor if kind is not Tensor and weight_of(tensor) else tensor.detach(), tensor._version))

    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is _WeightView:
            place, size, stride, offset = packed
            value = place.read(place.weight)
            if (second := Models.current.second_order) and torch.is_grad_enabled():
                second.watch(place, value)
            return value.as_strided(size, stride, value.storage_offset() + offset)
        if self.outer:
            return self.outer[1](packed)
        tensor, version = packed
        if tensor._version != version:  # Hooks switch off autograd's own check.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(tensor.shape)} is at version {tensor._version}; expected version {version}"
            )
        return tensor


class SecondOrder(_Hooks):
    """For a backward that makes a graph. Its nodes save weights too, and no module's hook gathers for them."""

    def __init__(self, outer: _HookPair | None) -> None:
        super().__init__(outer, {})
        self._storages = dict[int, StorageWeakRef]()

    def watch(self, place: Place, value: Tensor) -> None:
        """The weak reference keeps another tensor from getting the storage's address."""
        address = _STORAGE_OF(value)
        self._storages[address] = StorageWeakRef(value.untyped_storage())
        self.watched[address] = [place._replace(start=value.storage_offset())]

    def pack(self, tensor: Tensor) -> object:
        if (weight := weight_of(tensor)) and weight.is_whole:
            with placeholders():
                return _WeightView((Place(weight, 0, tensor.dtype, read_alone), tensor.size(), tensor.stride(), 0))
        return super().pack(tensor)


@contextmanager
def for_second_order() -> Iterator[None]:
    hooks = SecondOrder(_hooks_in_force())
    with ExitStack() as stack:
        if torch._C._autograd._saved_tensors_hooks_is_enabled():
            stack.enter_context(replaced(Models.current, "second_order", hooks))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack))
        yield


@contextmanager
def watching(weights: Iterable[Weight], read: Reader) -> Iterator[None]:
    """Tell `by_reference` of whole weights."""
    watched, storages = thread.watched, []
    with placeholders():
        for weight in weights:
            param = weight.param
            storages.append(storage := _STORAGE_OF(param))
            watched.setdefault(storage, []).append(Place(weight, param.storage_offset(), param.dtype, read))
    try:
        yield
    finally:
        for storage in storages:
            watched[storage].pop()
            if not watched[storage]:
                del watched[storage]


def read_alone(weight: Weight) -> Tensor:
    return gather.read([weight], "gathering a weight again for backward")[0]


def at_end(callback: Callable[[], None]) -> None:
    """Of the backward that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def following_hooks() -> Iterator[None]:
    """Where torch does not tell which saved-tensor hooks are in force, keep a list."""

    def push(original: Callable[..., None], *hooks: Any) -> None:
        original(*hooks)
        thread.saving_hooks.append(hooks)

    def pop(original: Callable[[], None]) -> None:
        original()
        del thread.saving_hooks[-1:]

    with ExitStack() as stack:
        for name, wrapper in () if _TOP_HOOKS else (("push", push), ("pop", pop)):
            stack.enter_context(wrapped(torch._C._autograd, f"_{name}_saved_tensors_default_hooks", wrapper))
        yield


@CORE.installs("torch", uses=[f"_C._autograd._saved_tensors_hooks_{verb}" for verb in ("disable", "enable")])
@contextmanager
def _giving_way_to_torch_func() -> Iterator[None]:
    """It refuses to run under saved-tensor hooks. So ours go meanwhile, and autograd saves as it does without us."""

    def disable(original: Callable[..., None], *args: Any) -> None:
        if (hooks := _hooks_in_force()) and isinstance(getattr(hooks[0], "__self__", None), _Hooks):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            thread.suspended_hooks.append(hooks)
        original(*args)

    def enable(original: Callable[[], None]) -> None:
        original()
        if thread.suspended_hooks:
            torch._C._autograd._push_saved_tensors_default_hooks(*thread.suspended_hooks.pop())

    with (
        wrapped(torch._C._autograd, "_saved_tensors_hooks_disable", disable),
        wrapped(torch._C._autograd, "_saved_tensors_hooks_enable", enable),
    ):
        yield


@CORE.installs("torch", uses=["autograd.function.BackwardCFunction", "_C._FunctionBase.saved_tensors"])
@contextmanager
def _returning_parameters() -> Iterator[None]:
    """Under hooks, a custom function gets back a new tensor for each that it has saved, without its attributes."""
    context, unpack = torch.autograd.function.BackwardCFunction, torch._C._FunctionBase.saved_tensors.__get__

    def save(original: Callable[..., None], ctx: FunctionCtx, *tensors: Tensor | None) -> None:
        original(ctx, *tensors)
        if thread.watched:
            ctx._zero_patch_saved = [weight_of(tensor) for tensor in tensors]

    def saved_tensors(ctx: FunctionCtx) -> tuple[Tensor | None, ...]:
        values = unpack(ctx)
        weights = vars(ctx).get("_zero_patch_saved")
        return tuple(map(_as_parameter, weights, values)) if weights else values

    with (
        wrapped(FunctionCtx, "save_for_backward", save),
        replaced(context, "saved_tensors", property(saved_tensors)),
    ):
        yield


def _as_parameter(weight: Weight | None, value: Tensor) -> Tensor:
    if not weight or weight.state in (State.IN_USE, State.OPEN):
        return weight.param if weight else value
    if value is not weight.param:
        marks = vars(weight.param).items()
        vars(value).update({name: v for name, v in marks if not name.startswith(_NOT_USERS) and not callable(v)})
    return value


def by_reference() -> AbstractContextManager[None]:
    if not torch.is_grad_enabled() or not torch._C._autograd._saved_tensors_hooks_is_enabled():
        return nullcontext()
    if _are_ours(outer := _hooks_in_force()):
        return nullcontext()
    hooks = _Hooks(outer, thread.watched)  # Over gradient checkpointing's hooks, which still get every activation.
    return torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack)


def keeps_views() -> bool:
    """Whether a view of a weight that stays whole costs nothing to save. A user's hooks might copy it to the host."""
    hooks = _hooks_in_force()
    return hooks is None or getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_by_reference(weight: Tensor) -> bool:
    return _are_ours(_hooks_in_force()) and _STORAGE_OF(weight) in thread.watched


def _last_listed_hooks() -> _HookPair | None:
    return stack[-1] if (stack := thread.saving_hooks) else None


_hooks_in_force = functools.partial(_TOP_HOOKS, True) if _TOP_HOOKS else _last_listed_hooks


def _are_ours(hooks: _HookPair | None) -> bool:
    return hooks is not None and type(getattr(hooks[0], "__self__", None)) is _Hooks


def for_recomputation(weight: Weight) -> nn.Parameter:
    """A whole copy of a weight that checkpointed code reads in backward, outside the forward of any module."""
    value = nn.Parameter(gather.read([weight], "recomputing a checkpointed layer")[0], weight.param.requires_grad)
    if value.requires_grad:
        value.register_hook(lambda _: weight.raise_for_gradient("a checkpointed layer"))
    return value
