"""New parameters and modules made from partitioned ones: deep copies, casts and `Embedding.from_pretrained`."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.patching import replaced
from ds_peft_patch.zero import reads, runner, shards, writes

_casting = threading.local()


def copy_of(param: Tensor) -> Tensor:
    return _derive(param, param.requires_grad, "copying a partitioned parameter", share=False)


def revive(module: nn.Module) -> None:
    """Set up a module that `deepcopy` has just filled in."""
    runner.dismiss(module)
    runner.adopt_if_partitioned(module)


def embedding_around(table: Tensor, freeze: bool, build: Callable[[Tensor], nn.Embedding]) -> nn.Embedding:
    """As in torch, the new weight shares the old one's memory but has a `requires_grad` of its own."""
    with outside_init():
        embedding = build(shards.shaped_like(table))
    if table.requires_grad and not freeze:
        embedding.weight = table  # Two trained parameters cannot share shards, and tying them comes to the same.
    else:
        embedding.weight = _derive(table, not freeze, "calling Embedding.from_pretrained", share=True)
    return embedding


def convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool, run: Callable[[], Any]) -> Any:
    """`Module._apply`, which casts only the placeholders. Shards stay on the device that DeepSpeed chose."""
    if getattr(_casting, "active", False):
        return run()
    params = [param for param in module.parameters(recurse) if shards.is_partitioned(param)]
    params = [param for param in shards.partitioned_in(params) if fn(param.data.new_empty(0)).dtype != param.dtype]
    with replaced(_casting, "active", True), casting(params, f"casting {type(module).__name__}"):
        return run()


@contextmanager
def casting(params: list[Tensor], what: str) -> Iterator[None]:
    """The shards of `params` follow whatever dtype the block gives the parameters."""
    writes.refuse_quantized(params, what)
    for param in params:
        if shards.oddity(param) or (writes.has_master(param) and not shards.is_held(param)):
            raise UnsupportedError(
                f"{what} would change the dtype of weights that are {shards.oddity(param) or 'being trained'}, in "
                "buffers that DeepSpeed owns.\nCast before deepspeed.initialize, or after merge_and_unload."
            )
    with writes.writing(params, what) as agreed:
        yield
        for param in params:
            if agreed and not writes.has_master(param):
                param.ds_tensor.data = param.ds_tensor.data.to(param.dtype)
                param.ds_secondary_tensor = None


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `module.to(dtype)`, this leaves the buffers alone."""
    params = [param for param in shards.partitioned_in(module) if param.is_floating_point() and param.dtype != dtype]
    with casting(params, f"casting {type(module).__name__}"):
        for param in params:
            param.data = param.data.to(dtype)


def inside_init() -> bool:
    return bool(getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "zero_init_context", 0))


@contextmanager
def outside_init() -> Iterator[None]:
    from deepspeed.runtime.zero import partition_parameters

    partition_parameters.shutdown_init_context()
    try:
        yield
    finally:
        partition_parameters.restore_init_context()


def _derive(param: Tensor, requires_grad: bool, what: str, *, share: bool) -> Tensor:
    """A new partitioned parameter with the values of `param`, or an ordinary one for a rank that is on its own."""
    with writes.writing([param], what, optional=True) as agreed:
        if agreed and not shards.oddity(param):
            shard = param.ds_tensor
            if not share:
                shard = shard.detach().to(param.dtype, copy=True)
                vars(shard).update(vars(param.ds_tensor))
            new = nn.Parameter(shards.shaped_like(param), requires_grad)
            _partitioner(param)._convert_to_deepspeed_param(new)
            new.ds_tensor, new.ds_numel_aligned = shard, param.ds_numel_aligned
            shards.empty(new)
            shards.record(new)
            return new
    new = nn.Parameter(reads.read([param], what)[0].clone(), requires_grad)
    if agreed:
        with torch.no_grad():
            param.convert_to_zero_parameters([new])
    return new


def _partitioner(param: Tensor) -> Any:
    """The `zero.Init` that partitioned `param`, which only the closures that it left on it know."""
    return inspect.getclosurevars(param.convert_to_zero_parameters).nonlocals["self"]
