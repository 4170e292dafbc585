"""The general way to run an operation: on whole copies of the weights, which are stored if it changes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.ranks.threads import is_background_thread
from ds_peft_patch.weights import gather, partials, write
from ds_peft_patch.weights.alias import (
    Alias,
    Intercepted,
    is_own_leaf,
    source_of,
    tensors_in,
    tracks,
    view_in,
    weight_behind,
    with_tensors,
)
from ds_peft_patch.weights.finding import weight_of
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import autograd, views
from ds_peft_patch.weights.weight import State, Weight

Function = Callable[..., Any]

# These set every element of their first argument without reading it.
_OVERWRITES = {"normal_", "uniform_", "constant_", "kaiming_uniform_", "bernoulli_", "random_", "exponential_", "copy_"}
_IN_GRAPH = "graph"


class _Copies:
    """Whole values for the weights and aliases among some arguments."""

    def __init__(self, tensors: Sequence[Tensor], what: str, unread: Weight | None = None) -> None:
        self.what = what
        self.intercepted = list({id(t): t for t in tensors if isinstance(t, Intercepted)}.values())
        weights = sorted({w for w in map(weight_behind, self.intercepted) if w}, key=lambda weight: weight.id)
        write.keep_pointer_writes(weights)
        self.wholes = _read(weights, what, unread)
        self._versions = {weight: whole._version for weight, whole in self.wholes.items()}
        self.values = {id(tensor): self._value_of(tensor) for tensor in self.intercepted}
        self._layouts = {key: _layout(value) for key, value in self.values.items()}

    def put_into(self, arguments: Any) -> Any:
        return with_tensors(arguments, lambda tensor: self.values.get(id(tensor), tensor))

    def fingerprints(self) -> dict[Weight, int]:
        return {weight: partials.fingerprint(whole) for weight, whole in self.wholes.items()}

    def store(self, also: Sequence[Weight] = ()) -> None:
        """Store the values that have been written to."""
        changed = {w: whole for w, whole in self.wholes.items() if whole._version != self._versions[w] or w in also}
        for tensor in self.intercepted:
            if _layout(value := self.values[id(tensor)]) == self._layouts[id(tensor)]:
                continue
            if not value.numel():  # Scripts free a model like this. Without the plugin it does nothing either.
                changed = {each: whole for each, whole in changed.items() if each is not weight_behind(tensor)}
                for each in self.wholes:
                    each.recent.pop(_IN_GRAPH, None)
                continue
            if not (weight := source_of(tensor)) or value.shape != weight.shape or not value.is_contiguous():
                raise UnsupportedError(
                    f"{self.what} would change the shape or the memory of a partitioned weight.\n"
                    "Use the operation's out-of-place form, and assign a new nn.Parameter."
                )
            # It has only been given other memory, as cuDNN gives a recurrent layer's weights one buffer.
            changed[weight] = value
            if self.wholes[weight].equal(value):
                del changed[weight]
        for weight in changed:
            weight.recent.pop(_IN_GRAPH, None)
        write.assign(changed, self.what, keep_precision=True)

    def _value_of(self, tensor: Tensor) -> Tensor:
        weight = weight_behind(tensor)
        assert weight
        whole = self.wholes[weight]
        whole = autograd.connected(weight, whole) if tracks(tensor) and torch.is_grad_enabled() else whole.detach()
        return _finish(tensor, whole)


def run(name: str, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = tensors_in((args, kwargs))
    if is_in_place(name):  # nn.init's functions switch grad off themselves, and pass their tensor by name.
        autograd.refuse_write_in_graph(tensors_in(args[:1]))
    first = source_of(tensors[0]) if name in _OVERWRITES and isinstance(tensors[0], Intercepted) else None
    unread = first if first not in map(weight_behind, tensors[1:]) else None
    verb = "changing" if is_in_place(name) else "reading"
    whole = _Copies(tensors, f"{verb} a partitioned weight with {name}", unread)
    # These update their running statistics without counting a version.
    before = whole.fingerprints() if "batch_norm" in name or "instance_norm" in name else {}
    result = func(*whole.put_into(args), **whole.put_into(kwargs))
    whole.store(also=[weight for weight, _ in before.items() - whole.fingerprints().items()] if before else [])
    given = {id(whole.values[id(tensor)]): tensor for tensor in whole.intercepted}
    return views.as_aliases(result, {} if any(map(is_own_leaf, whole.intercepted)) else whole.wholes, given)


def apply_function(apply: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A custom `autograd.Function`. It gets ordinary tensors, which it may save, or hand to a kernel."""
    with raw():
        args = [as_ordinary(arg) if isinstance(arg, Tensor) else arg for arg in args]
        whole = _Copies([arg for arg in args if isinstance(arg, Tensor)], "applying an autograd.Function to a weight")
        for tensor in whole.intercepted:
            if weight := weight_of(tensor):
                value = whole.values[id(tensor)]  # TRL's fused losses take it for the parameter, and ask for these.
                value.ds_status = type(weight.param.ds_status).AVAILABLE
                value.ds_shape, value.ds_numel = weight.shape, weight.numel
    result = apply(*(whole.values.get(id(arg), arg) for arg in args), **kwargs)
    with raw():
        whole.store()
    return result


def collective(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """One of torch.distributed's operators. They leave no trace of a write, and may finish it later."""
    args = with_tensors(args, as_ordinary)
    name = operator.overloadpacket.__name__
    whole = _Copies(tensors_in(args), f"passing a partitioned weight to torch.distributed ({name})")
    result = operator(*whole.put_into(args), **kwargs)
    targets = [tensor for tensor in tensors_in(args[0]) if isinstance(tensor, Intercepted) and name.endswith("_")]
    if targets:
        # For a blocking call NCCL gives no handle, from torch 2.8. It has made the stream wait already.
        if work := torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result):
            work.wait()
        whole.store(also=[weight for weight in map(weight_behind, targets) if weight])
    return with_tensors(result, lambda t: next((x for x in whole.intercepted if whole.values[id(x)] is t), t))


def values_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor, in no graph, with the values of `tensor`."""
    with raw(), torch.no_grad():
        if isinstance(tensor := as_ordinary(tensor), Intercepted):
            return _Copies([tensor], "reading a partitioned weight").values[id(tensor)]
        return tensor.detach()


def has_values(tensor: Tensor) -> bool:
    """Whether it is an alias whose weight is in use, and so whole, or has let go of its old values."""
    if not isinstance(tensor, Alias):
        return False
    if not isinstance(source := tensor.source, Weight):
        return True
    in_use = source.interceptor is not None and not isinstance(source.param, Intercepted) and source.is_whole
    return in_use and (source.state is State.OPEN or not is_background_thread())


def as_ordinary(tensor: Tensor) -> Tensor:
    """An ordinary view in place of such an alias."""
    if not isinstance(tensor, Alias) or not has_values(tensor):
        return tensor
    if isinstance(source := tensor.source, Tensor):
        return _finish(tensor, source)
    assert source.interceptor is not None
    return _finish(tensor, source.param if tensor.tracks else source.interceptor.tracked_data())


def remember(purpose: str, weight: Weight, value: Tensor) -> None:
    """Let `value` serve a second use while something keeps it alive. It must be contiguous, and start its memory."""
    weight.recent[purpose] = weight.version, StorageWeakRef(value.untyped_storage())


def recall(purpose: str, weight: Weight) -> Tensor | None:
    version, reference = weight.recent.get(purpose, (None, None))
    if reference is None or version != weight.version or weight in Weights.current.exposed:
        return None
    if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is None:
        return None
    with torch.inference_mode(False):
        return weight.data.new_empty(0, device=storage.device).set_(storage, 0, weight.shape)


def is_in_place(name: str) -> bool:
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))


def _read(weights: list[Weight], what: str, unread: Weight | None) -> dict[Weight, Tensor]:
    """Copies that can be written to. Uses in one graph share a copy: a chunked loss would keep one for each chunk."""
    shared = torch.is_grad_enabled()
    wholes = {w: value for w in weights if shared and (value := recall(_IN_GRAPH, w)) is not None}
    with torch.inference_mode(False):
        if unread:
            wholes[unread] = unread.data.new_empty(unread.shape)
        missing = [weight for weight in weights if weight not in wholes]
        for weight, value in zip(missing, gather.read(missing, what), strict=True):
            fresh = not weight.is_whole and not value.storage_offset()
            wholes[weight] = value if fresh else value.clone(memory_format=torch.contiguous_format)
            if shared:
                remember(_IN_GRAPH, weight, wholes[weight])
    return {weight: wholes[weight] for weight in weights}


def _finish(tensor: Tensor, whole: Tensor) -> Tensor:
    view = view_in(tensor, whole)
    return autograd.connected_to_leaf(tensor, view) if isinstance(tensor, Alias) and is_own_leaf(tensor) else view


def _layout(value: Tensor) -> object:
    return value.shape, value.stride(), value.untyped_storage()._cdata
