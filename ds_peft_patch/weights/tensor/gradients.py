"""`p.grad`, and the operations on it that clipping and logging make for every weight in every step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.patches import TRUE_WEIGHTS
from ds_peft_patch.ranks.threads import in_backward
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.alias import Intercepted, source_of
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import callers, whole
from ds_peft_patch.weights.weight import Weight, shows_placeholders
from ds_peft_patch.wrapping import replaced

_GRAD = torch._C.TensorBase.grad
_POWERS = {"mul_": 1, "multiply_": 1, "__imul__": 1, "div_": -1, "divide_": -1, "__itruediv__": -1, "__idiv__": -1}


@TRUE_WEIGHTS.installs("torch")
@contextmanager
def _answering_for_gradients() -> Iterator[None]:
    with replaced(nn.Parameter, "grad", property(_get, _set, lambda param: _set(param, None))):
        yield


def attempt(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Zeroing, or scaling by a number, is only noted. The ranks compare their notes when they next meet."""
    listed, name = name.startswith("_foreach_"), name.removeprefix("_foreach_")
    if kwargs or (name not in _POWERS and name != "zero_") or len(args) != 1 + (name in _POWERS):
        return NotImplemented
    sources = [source_of(tensor) for tensor in (args[0] if listed else args[:1])]
    gradients = [each for each in sources if isinstance(each, Gradient) and each not in Weights.current.exposed]
    number = _number(args[1]) if name in _POWERS else 1
    if len(gradients) < len(sources) or number is None or (not number and _POWERS[name] < 0):
        return NotImplemented
    for gradient in gradients:
        if name in _POWERS:
            gradient.multiplier *= number ** _POWERS[name]
        else:
            gradient.store.zero(gradient)
        gradient.note_change()
    return args[0]


def norm_by_rank(gradient: Gradient, statistic: str, what: str) -> list[float] | None:
    """Each rank's norm of its shard. One exchange brings those of all the engine's gradients."""
    store, channel = gradient.store, transfer.channel_of(gradient)
    shards = store.shards()
    if not statistic.startswith("norm") or (order := float(statistic.split()[1])) <= 0:  # Padding would count.
        return None
    if shards.get(gradient.weight.id) is not gradient.padded_shard:
        return None
    if statistic not in store.norms:
        if (table := channel.tabulate(what, gradient.id, statistic)) is None:
            dtype = torch.promote_types(gradient.dtype, torch.float32)
            own = torch.stack([torch.linalg.vector_norm(shard, order, dtype=dtype) for shard in shards.values()])
            rows = own.to(gradient.rank_device).repeat(channel.size, 1)
            with channel.agreed(), channel.watched(what):
                transfer.finish(transfer.fill_rows(rows, channel), channel, rows.device)
            table = rows.tolist()
        store.norms[statistic] = dict(zip(shards, map(list, zip(*table, strict=True)), strict=True))
    return store.norms[statistic].get(gradient.weight.id)


def _number(value: object) -> float | None:
    is_scalar = isinstance(value, Tensor) and not isinstance(value, Intercepted) and not value.dim()
    return float(value) if is_scalar or isinstance(value, int | float) else None  # type: ignore[arg-type]


def _get(param: nn.Parameter) -> Tensor | None:
    if (weight := _weight(param)) is None:
        return _GRAD.__get__(param)
    with raw():
        own = _GRAD.__get__(param)
    engine = weight.engine
    if own is None and engine and engine.has_gradients and _is_users():
        return engine.show_gradient(weight)
    return own


def _set(param: nn.Parameter, value: Tensor | None) -> None:
    weight = _weight(param)
    engine = weight.engine if weight else None
    if not weight or not engine or (value is None and not engine.has_gradients) or not _is_users():
        return _GRAD.__set__(param, value)
    if isinstance(source := source_of(value), Gradient) and source.weight is weight and value is _get(param):
        return None  # as in `p.grad *= 2`
    if value is not None:
        value = whole.values_of(value)
        if value.shape != weight.shape:
            with weight.in_true_shape(), raw():
                return _GRAD.__set__(param, value if value.numel() else None)  # for torch's error
    with raw():
        if engine.assign_gradient(weight, value):
            return _GRAD.__set__(param, None)
        with weight.in_true_shape():
            return _GRAD.__set__(param, value)


def _weight(param: nn.Parameter) -> Weight | None:
    weight = param.__dict__.get("_zero_patch")
    return weight if weight is not None and weight.param is param and not shows_placeholders() else None


def _is_users() -> bool:
    """A hook in backward gets this rank's own gradient, as under DDP."""
    return not in_backward() and not callers.is_deepspeed()
