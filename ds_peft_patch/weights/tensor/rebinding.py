"""What in torch points a tensor at other memory: `tensor.data = value`, and `nn.Parameter(tensor)`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.patches import TRUE_WEIGHTS
from ds_peft_patch.weights import convert, copies, write
from ds_peft_patch.weights.alias import Alias, Intercepted, source_of, weight_behind
from ds_peft_patch.weights.gradient import Gradient
from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.tensor import shardwise, views
from ds_peft_patch.weights.tensor.whole import as_ordinary, values_of
from ds_peft_patch.weights.weight import State


def rebind(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`. The weight takes the values, dtype and shape, and stays partitioned on its device."""
    what = "assigning to the .data of a partitioned weight"
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    if isinstance(gradient := source_of(tensor), Gradient) and gradient.shown == id(tensor):
        return write.assign({gradient: values_of(value).expand(gradient.shape)}, what)
    if isinstance(tensor, Alias):
        return _rebind_alias(tensor, values_of(value))
    weight = weight_behind(tensor)
    assert weight
    if source_of(value) is weight or not views.shaped(value).numel():
        return None  # The second is how hand-written code releases a weight, or frees a model.
    if views.shaped(value).shape != weight.shape:
        return convert.reshape(weight, values_of(value), what)
    value = as_ordinary(value)
    convert.cut_aliases([weight], what)
    if value.dtype != weight.dtype:
        write.refuse_quantized([weight], what)
        convert.cast({weight: value.dtype}, what)
    with torch.no_grad():
        arguments = [Alias.of(weight), value]
        if shardwise.attempt("copy_", Tensor.copy_, arguments, {}) is NotImplemented:
            write.assign({weight: values_of(value)}, what)
    return None


def new_parameter(data: Tensor, requires_grad: bool) -> nn.Parameter:
    """`nn.Parameter(data)`. As in torch it shares the memory of a whole weight. That of a part it cannot."""
    with raw():
        if (weight := source_of(data)) and weight.state is not State.OPEN and not isinstance(weight, Gradient):
            return copies.derive(weight, requires_grad, "making a Parameter of a partitioned weight", share=True)
        return nn.Parameter(values_of(data), requires_grad)


@TRUE_WEIGHTS.installs("torch", uses=["library._scoped_library", "ops.aten._has_compatible_shallow_copy_type"])
@contextmanager
def _refusing_aliases_as_data() -> Iterator[None]:
    """`ordinary.data = alias` would point at no memory, and crash the process at the next read.

    The setter consults nothing of its value but this operator. The key is one that only tensor subclasses have.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(tensor: Tensor, value: Tensor) -> bool:
        if isinstance(value, Alias) and not isinstance(tensor, Intercepted):
            raise UnsupportedError(
                "an ordinary tensor cannot take a partitioned weight as its .data.\nclone() it first."
            )
        return operator.decompose(tensor, value)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, check, "PythonTLSSnapshot")
        yield


def _rebind_alias(alias: Alias, value: Tensor) -> None:
    """It becomes an ordinary tensor."""
    if weight := weight_behind(alias):
        del weight.aliases[id(alias)]
    torch.utils.swap_tensors(alias, value.detach())
