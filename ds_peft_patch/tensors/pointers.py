"""Raw pointers, as Triton, ctypes and DLPack take them. They point into a whole copy of the weight.

Nothing says when a pointer is done with, so the copy lives until the weight changes or a model next runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.runtime import runtime
from ds_peft_patch.tensors import callers
from ds_peft_patch.weights import gather, write
from ds_peft_patch.weights.alias import view_in, weight_behind
from ds_peft_patch.weights.param import DEFAULT_BUDGET, ShardedParam

NAMES = {
    "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__",
    "__cuda_array_interface__",
}  # fmt: skip
LIMIT = DEFAULT_BUDGET  # elements behind pointers at a time


def take(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    weight = weight_behind(args[0])
    assert weight
    if func.__name__ == "__get__" and weight.device.type != "cuda":
        raise AttributeError("__cuda_array_interface__")  # NumPy's and CuPy's hasattr probes must not gather.
    whole = _addresses(weight) if callers.only_compares_pointers() else _exposed(weight)
    return func(view_in(args[0], whole), *args[1:], **kwargs)


def expire() -> None:
    """Before a model runs or steps: store what was written through the pointers, and free their memory."""
    if runtime.exposed:
        try:
            write.keep_pointer_writes(sorted(runtime.exposed, key=lambda weight: weight.id))
        finally:
            runtime.exposed.clear()
    if runtime.addresses:
        runtime.addresses.clear()


def _exposed(weight: ShardedParam) -> Tensor:
    if weight not in runtime.exposed:
        if runtime.exposed and weight.numel + sum(other.numel for other in runtime.exposed) > LIMIT:
            raise UnsupportedError(
                "code has taken raw pointers to more partitioned weights than can be kept whole at once.\n"
                "Take each inside `with ds_peft_patch.gathered(weight):`. To find tied weights, compare with `is`."
            )
        (whole,) = gather.read([weight], "taking the pointer of a partitioned weight")
        runtime.exposed[weight] = (whole := whole.clone()), write.fingerprint(whole)
    return runtime.exposed[weight][0]


def _addresses(weight: ShardedParam) -> Tensor:
    """Memory that is never touched, and so costs only its addresses."""
    if weight not in runtime.addresses or runtime.addresses[weight].dtype != weight.dtype:
        runtime.addresses[weight] = weight.data.new_empty(weight.shape, device="cpu")
    return runtime.addresses[weight]
