"""Raw pointers, as Triton, ctypes and DLPack take them. They point into a whole copy of the weight.

Nothing says when a pointer is done with, so the copy lives until the weight changes or a model next runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.weights import gather, write
from ds_peft_patch.weights.alias import view_in, weight_behind
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import callers
from ds_peft_patch.weights.weight import DEFAULT_BUDGET, Weight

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
    if exposed := Weights.current.exposed:
        try:
            write.keep_pointer_writes(sorted(exposed, key=lambda weight: weight.id))
        finally:
            exposed.clear()
    Weights.current.addresses.clear()


def _exposed(weight: Weight) -> Tensor:
    if weight not in (exposed := Weights.current.exposed):
        if exposed and weight.numel + sum(other.numel for other in exposed) > LIMIT:
            raise UnsupportedError(
                "code has taken raw pointers to more partitioned weights than can be kept whole at once.\n"
                "Take each inside `with ds_peft_patch.gathered(weight):`. To find tied weights, compare with `is`."
            )
        (whole,) = gather.read([weight], "taking the pointer of a partitioned weight")
        exposed[weight] = (whole := whole.clone()), write.fingerprint(whole)
    return exposed[weight][0]


def _addresses(weight: Weight) -> Tensor:
    """Memory that is never touched, and so costs only its addresses. Weights that share shards share it."""
    weight = min(weight.twins or [weight], key=lambda twin: twin.id)
    if weight not in (addresses := Weights.current.addresses) or addresses[weight].dtype != weight.dtype:
        addresses[weight] = weight.data.new_empty(weight.shape, device="cpu")
    return addresses[weight]
