"""Whole values of partitioned parameters. Any rank may read at any time, alone or with the others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ds_peft_patch.ranks.channel import Channel, Reply, Request
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.zero import shards, transfer

_PIN = -1  # in ds_active_sub_modules, the id of no module: an engine does not release what is in use


def request(channel: Channel, params: Sequence[Tensor], what: str, method: str, amount: int = 0) -> Reply:
    """Ask for `params`. If all ranks agree on them and on `method`, the caller must now gather by that method."""
    ids = sorted(param.ds_id for param in params)
    # Serving the rank that is furthest behind lets it catch up. Backward runs from the last parameter to the first.
    order = ids[0] if torch._C._current_graph_task_id() == -1 else (1 << 40) - ids[-1]
    return channel.ask(Request(Kind.READ, what, method, ids, amount=amount, order=order))


def fetch(params: Sequence[Tensor], what: str, served: Mapping[int, Tensor] | None = None) -> list[Tensor]:
    """Values rebuilt from the shards. `served` holds those that an earlier request has already brought."""
    values = dict(served or {})
    for channel, shared in transfer.by_channel(params).items():
        while missing := [param for param in shared if param.ds_id not in values]:
            reply = request(channel, missing, what, "read")
            values |= reply.values
            if reply.agreed:
                with channel.agreed(), channel.watched(what):
                    values |= _gather(missing, channel)
    with torch.inference_mode(False):
        return [values[param.ds_id].to(param.device, param.dtype) for param in params]


def read(params: Sequence[Tensor], what: str) -> list[Tensor]:
    """Whole values, with no communication for what is gathered already."""
    missing = shards.partitioned_in([param for param in params if shards.is_missing(param)])
    fetched = dict(zip(map(id, missing), fetch(missing, what), strict=True))
    return [fetched[id(param)] if id(param) in fetched else param.detach() for param in params]


def with_marks(model: nn.Module, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The model's state dict, or the `given` one, with the partitioned parameter wherever there is a placeholder."""
    own = model.state_dict(keep_vars=True)
    if given is None:
        return own
    empty = [key for key, value in given.items() if isinstance(value, Tensor) and not value.numel()]
    return {**given, **{key: own[key] for key in empty if shards.is_partitioned(own.get(key))}}


def whole_state(state: Mapping[str, Any], what: str, device: Any = None) -> dict[str, Any]:
    """A `keep_vars` state dict with whole, detached tensors. Tied entries stay one tensor."""
    whole: dict[int, Tensor] = {}
    for batch in _batches(shards.partitioned_in([value for value in state.values() if isinstance(value, Tensor)])):
        whole |= {id(param): value.to(device) for param, value in zip(batch, read(batch, what), strict=True)}
    for value in state.values():
        if isinstance(value, Tensor) and id(value) not in whole:
            whole[id(value)] = value.detach().to(device)
    return {key: whole.get(id(value), value) for key, value in state.items()}


@contextmanager
def held(params: Sequence[Tensor], what: str, *, commits: bool | None = False) -> Iterator[None]:
    """Keep `params` whole, then leave each as it was found.

    `commits` tells nested writes whether this context will store them; None hides it from them.
    """
    missing = [param for param in params if not shards.is_gathered(param)]
    placeholders = {id(param): param.data for param in missing}
    for param, value in zip(missing, fetch(missing, what), strict=True):
        shards.fill(param, value)
    value = None  # The generator's frame must not keep a weight alive.
    for param in params:
        record = shards.record(param)
        record.holds += 1
        record.contexts += [] if commits is None else [commits]
        if shards.engine_of(param):
            param.ds_active_sub_modules.add(_PIN)
    try:
        yield
    finally:
        for param in params:
            record = shards.record(param)
            record.holds -= 1
            if commits is not None:
                record.contexts.pop()
            if not record.holds:
                param.ds_active_sub_modules.discard(_PIN)
            if id(param) in placeholders and shards.is_gathered(param) and not param.ds_active_sub_modules:
                shards.empty(param, placeholders[id(param)])


@contextmanager
def on_demand(module: nn.Module, what: str) -> Iterator[None]:
    """For code that mostly reads shapes: an operation on a parameter gets its value, and nothing else is gathered."""

    class Substitute(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            args, kwargs = tree_map(lambda x: read([x], what)[0] if shards.is_missing(x) else x, (args, kwargs or {}))
            return operation(*args, **kwargs)

    with shards.true_shapes(module), Substitute():
        yield


def _gather(params: Sequence[Tensor], channel: Channel) -> dict[int, Tensor]:
    plain = [param for param in params if not shards.oddity(param)]
    values = dict(zip((param.ds_id for param in plain), transfer.gather(plain, channel), strict=True))
    for param in params:
        if param.ds_id not in values:  # Only DeepSpeed can swap in or dequantize.
            param.all_gather_coalesced([param], quantize=hasattr(param.ds_tensor, "ds_quant_scale")).wait()
            values[param.ds_id] = param.data.clone() if channel.size == 1 else param.data
            param.partition()
    return values


def _batches(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    total = 0
    for param in params:
        size = param.ds_numel * param.element_size()
        if batch and total + size > transfer.BUNDLE:
            yield batch
            batch, total = [], 0
        batch.append(param)
        total += size
    if batch:
        yield batch
