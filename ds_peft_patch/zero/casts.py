"""Changing the dtype of partitioned parameters. Shards stay on the device that DeepSpeed chose."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.patching import replaced
from ds_peft_patch.zero import shards, writes

_converting = threading.local()


def convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool, run: Callable[[], Any]) -> Any:
    """`Module._apply`, which casts only the placeholders. It recurses; the outermost call does the work."""
    if "deepspeed" not in sys.modules or getattr(_converting, "active", False):
        return run()
    params = shards.partitioned_in(module if recurse else list(module._parameters.values()))
    params = [param for param in params if fn(param.data.new_empty(0)).dtype != param.dtype]
    with replaced(_converting, "active", True), casting(params, f"casting {type(module).__name__}"):
        return run()


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `module.to(dtype)`, this leaves the buffers alone."""
    params = [param for param in shards.partitioned_in(module) if param.is_floating_point() and param.dtype != dtype]
    with casting(params, f"casting {type(module).__name__}"):
        for param in params:
            param.data = param.data.to(dtype)


@contextmanager
def casting(params: list[Tensor], what: str) -> Iterator[None]:
    """The shards of `params` follow whatever dtype the block gives the parameters."""
    if oddity := next(filter(None, map(shards.oddity, params)), ""):
        raise UnsupportedError(f"{what} would change weights that are {oddity}.\nLoad the model in the wanted dtype.")
    with writes.writing(params, what) as agreed:
        yield
        for param in params if agreed else ():
            _cast_shard(param)


def refuse_training(engine: Any) -> None:
    if (
        engine
        and engine.was_cast
        and any(shards.record(p).home is not None for p in shards.partitioned_in(engine.root))
    ):
        raise UnsupportedError(
            "trained weights were cast to another dtype after deepspeed.initialize, and the optimizer's buffers "
            "cannot follow.\nCast them back before training on, or cast before deepspeed.initialize."
        )


def _cast_shard(param: Tensor) -> None:
    record, shard = shards.record(param), param.ds_tensor.data
    if record.home is None and writes.has_master(param) and (engine := shards.engine_of(param)):
        record.home, engine.was_cast = shard, True
    if record.home is not None and record.home.dtype == param.dtype:
        param.ds_tensor.data, record.home = record.home.copy_(shard), None
    else:
        param.ds_tensor.data = shard.to(param.dtype)
    writes.after_write(param, shards.local(param))
