"""`load_state_dict` into partitioned parameters."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.patching import replaced
from ds_peft_patch.ranks import company
from ds_peft_patch.ranks.channel import Request
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.zero import reads, shards, transfer, writes

_resuming = threading.local()


def resuming() -> AbstractContextManager[None]:
    """DeepSpeed's checkpoints hold placeholders on purpose, and it restores the shards by other means."""
    return replaced(_resuming, "active", True)


def load(module: nn.Module, state: dict[str, Any], prefix: str, run: Callable[[dict[str, Any]], None]) -> None:
    """Let torch load into stand-ins of the true shapes, so that its checks, hooks and errors are the usual ones."""
    slots = {
        name: param
        for name, param in module._parameters.items()
        if shards.is_partitioned(param)
        and (prefix + name in state or module._load_state_dict_pre_hooks)
        and writes.uncommitted([param])
    }
    if not slots or getattr(_resuming, "active", False):
        return run(state)
    what = f"loading {prefix + next(iter(slots))}"
    for name in slots:  # An entry of a partitioned model's state_dict() stands for that model's weight.
        if (source := shards.source_of(state.get(prefix + name))) is not None:
            if source is slots[name] and not shards.is_gathered(source):
                slots = {key: param for key, param in slots.items() if key != name}
            else:
                state = {**state, prefix + name: reads.read([source], what)[0]}
    blanks = {name: _blank(param) for name, param in slots.items()}
    module._parameters.update(blanks)
    try:
        run(state)
        results = {name: module._parameters.get(name) for name in slots}
    finally:
        module._parameters.update(slots)
    loaded = [(slots[name], value) for name, value in results.items() if value is not blanks[name] or value._version]
    if loaded:
        _store(loaded, what)
    return None


def from_first_rank(model: nn.Module, what: str, run: Callable[[], Any]) -> Any:
    """For a `run` that loads ordinary parameters, and finds fault with them, on the first rank only."""
    params = shards.partitioned_in(model)
    if not params:
        return run()
    channel = transfer.channel_of(params[0])
    with company.together(channel, what, params[0].ds_id):
        result = run()
    with writes.writing(params[:1], what), channel.watched(what):
        ordinary = [param for param in model.parameters() if not shards.is_partitioned(param) and not param.is_meta]
        transfer.broadcast(ordinary, 0, channel)
    return result


def _blank(param: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return nn.Parameter(param.data.new_empty(param.ds_shape, device="cpu"), param.requires_grad)


def _store(loaded: list[tuple[Tensor, Tensor]], what: str) -> None:
    params = [param for param, _ in loaded]
    writes.refuse_quantized(params, what)
    with writes.writing(params, what) as agreed:
        for param, value in loaded:
            if not agreed:
                param.data.copy_(value.detach())
                continue
            # Slices of different tensors would make a weight that no rank has loaded. The first rank's wins.
            channel = transfer.channel_of(param)
            request = Request(Kind.WRITE, what, "load", [param.ds_id], amount=writes.fingerprint(value))
            if len(set(channel.ask(request).amounts)) > 1:
                value = value.detach().to(param.dtype, copy=True)
                transfer.broadcast([value], 0, channel)
            writes.store(param, value)
