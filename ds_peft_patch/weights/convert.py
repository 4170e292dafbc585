"""What in torch would give a parameter other memory: another dtype, device or shape, or `assign=True`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from ds_peft_patch.patches import DTYPE_CAST, LOAD_STATE_DICT
from ds_peft_patch.ranks.threads import warn_at_line
from ds_peft_patch.weights import gather, storing, write
from ds_peft_patch.weights.alias import Intercepted
from ds_peft_patch.weights.finding import weight_of, weights_among, weights_in
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.weights.state import Weights, thread
from ds_peft_patch.weights.weight import State, Weight, placeholders, shows_placeholders
from ds_peft_patch.wrapping import Call, T, as_wrapper, replaced, unless, wrapped


@DTYPE_CAST.installs("torch", uses=["nn.Module._apply"])
def _casting_shards() -> AbstractContextManager[None]:
    return wrapped(nn.Module, "_apply", unless(torch.compiler.is_compiling, as_wrapper(_apply, nn.Module._apply)))


def _apply(call: Call[T], module: nn.Module, /, fn: Callable[[Tensor], Tensor], recurse: bool) -> T:
    """`.to(...)` casts or moves only the placeholders. It recurses, and the outermost call does the work."""
    if thread.converting:
        return call()
    weights = weights_in(module) if recurse else weights_among(module._parameters.values())
    recast = [weight for weight in weights if fn(weight.data.new_empty(0)).dtype != weight.dtype]
    with (
        replaced(thread, "converting", True),
        casting(recast, f"casting {type(module).__name__}"),
        placeholders(weights) if weights else nullcontext(),
    ):
        result = call()
    for weight in weights:
        follow_device(weight)
    return result


@LOAD_STATE_DICT.wraps("torch:nn.Module._load_from_state_dict")
def _load(
    call: Call[None], module: nn.Module, /, state_dict: StateDict, prefix: str, local_metadata: StateDict
) -> None:
    """With `assign=True` torch replaces each parameter, which would leave it whole and unknown to the engine."""
    slots = {name: weight for name, param in module._parameters.items() if (weight := weight_of(param))}
    if not slots or shows_placeholders():
        return call()
    released = [name for name in slots if prefix + name in state_dict and isinstance(slots[name].param, Intercepted)]
    if released and not thread.deferred:  # torch would bury the error in a list, with one for each weight.
        write.agree([slots[name] for name in released], f"loading {prefix + released[0]}")
    if not local_metadata.get("assign_to_params_buffers"):
        return call()
    try:
        call()
        loaded = {name: module._parameters.get(name) for name in slots}
    finally:
        module._parameters.update({name: weight.param for name, weight in slots.items()})
    with torch.no_grad():
        for name, weight in slots.items():
            if loaded[name] is not weight.param:
                weight.param.copy_(loaded[name])
    return None


def follow_device(weight: Weight) -> None:
    """After the placeholder has moved: the shard leaves the accelerator with it, and comes back with it."""
    if weight.kept and weight.kept.value.device != weight.device:
        weight.kept = None
    if weight.device.type == "cpu" != weight.rank_device.type:
        if not weight.parked_from and weight.is_plain and not weight.engine and not weight.optimizer:
            weight.parked_from, weight.param.ds_tensor.data = weight.padded_shard.device, weight.padded_shard.cpu()
    elif weight.parked_from:
        weight.param.ds_tensor.data, weight.parked_from = weight.padded_shard.to(weight.parked_from), None


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `module.to(dtype)`, this leaves the buffers alone."""
    weights = [weight for weight in weights_in(module) if weight.dtype.is_floating_point and weight.dtype != dtype]
    cast(dict.fromkeys(weights, dtype), f"casting {type(module).__name__}")


def cast(dtypes: dict[Weight, torch.dtype], what: str) -> None:
    with casting(list(dtypes), what):
        for weight, dtype in dtypes.items():
            weight.data = weight.data.to(dtype)


@contextmanager
def casting(weights: Sequence[Weight], what: str) -> Iterator[None]:
    """The shards of `weights` follow whatever dtype the block gives the parameters."""
    dtypes, plain = [weight.dtype for weight in weights], all(weight.is_plain for weight in weights)
    cut_aliases(weights if plain else [], what)
    with write.writing(weights if plain else [], what, optional=True) as agreed:
        yield
        for weight in weights if agreed and plain else ():
            _cast_shard(weight)
    if not (agreed and plain) and not all(weight.state is State.OPEN for weight in weights):
        for weight, dtype in zip(weights, dtypes, strict=True):
            weight.data = weight.data.to(dtype)
            weight.guard_placeholder()
        cause = "only some ranks do so" if plain else "DeepSpeed has quantized or swapped them"
        warn_at_line(f"{what} leaves its partitioned weights as they are, since {cause}. Load it in the wanted dtype.")


def forget_optimizer_slot(weight: Weight) -> None:
    weight.optimizer_slot = None
    Weights.current.cast.discard(weight)


def reshape(weight: Weight, value: Tensor, what: str) -> None:
    """Give a weight a `value` of another shape. An engine has laid out its buffers for the old one."""
    if weight.engine or weight.quantization or not weight.is_plain:
        if value.numel() == 1:  # Scripts free a model like this.
            return warn_at_line(f"{what} is ignored, as the weight cannot take another shape.")
        write.refuse_other_shape({weight: value}, what)
    cut_aliases([weight], what)
    with write.writing([weight], f"{what}, to make its shape {tuple(value.shape)}"):
        if weight.interceptor is not None:
            weight.interceptor.uninstall()
        if weight.twins is not None:
            weight.twins.discard(weight)
        weight.data = value.detach().to(weight.device, memory_format=torch.contiguous_format, copy=True)
        del weight.param.ds_id, weight.param._zero_patch, Weights.current.by_id[weight.id]
        weight.param.ds_tensor = None
        partition_alike(weight, [weight.param])
    return None


@torch.no_grad()
def partition_alike(weight: Weight, params: list[nn.Parameter]) -> None:
    """Partition ordinary parameters as `weight` is, with the first rank's values. A collective."""
    weight.param.convert_to_zero_parameters(param_list=params)


def cut_aliases(weights: Sequence[Weight], what: str) -> None:
    """These weights get new memory. As in torch, views and state dicts that were taken before keep the old values."""
    for weight in weights:
        if aliases := list(weight.aliases.values()):
            (value,) = gather.read([weight], what)
            value = value.clone() if weight.await_whole() else value
            for alias in aliases:
                alias.source = value
            weight.aliases.clear()


def _cast_shard(weight: Weight) -> None:
    """Give the shard the parameter's dtype. A trained one leaves its optimizer slot until it is cast back."""
    shard = weight.padded_shard
    if weight.engine and not weight.engine_dtype:
        weight.engine_dtype = shard.dtype
    if weight.optimizer_slot is None and weight.optimizer and weight.engine:
        weight.optimizer_slot = shard
        Weights.current.cast.add(weight)
    if weight.optimizer_slot is not None and weight.optimizer_slot.dtype == weight.dtype:
        weight.param.ds_tensor.data = weight.optimizer_slot.copy_(shard)
        forget_optimizer_slot(weight)
    else:
        weight.param.ds_tensor.data = shard.to(weight.dtype)
    storing.shard_changed(weight, keep_precision=True)
