"""Raw pointers. Most code only compares them, to find tied weights, and that must not gather the model.

Triton, ctypes and DLPack get a pointer into a whole copy of the weight. Nothing says when they are done with it, so the
copy lives until the weight changes or a model next runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.weights import gather, partials, write
from ds_peft_patch.weights.alias import view_in, weight_behind
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import callers
from ds_peft_patch.weights.weight import DEFAULT_BUDGET, Weight

_POINTERS, _STORAGES = {"data_ptr", "const_data_ptr"}, {"untyped_storage", "storage", "_typed_storage"}
NAMES = {*_POINTERS, *_STORAGES, "__dlpack__", "__cuda_array_interface__"}
LIMIT = DEFAULT_BUDGET  # elements behind pointers at a time


@functools.total_ordering
class Address:
    """What `data_ptr()` gives to other code. It compares as a number, and gathers only when it is made into one."""

    def __init__(self, number: int, real: Callable[[], int]) -> None:
        self._number, self._real = number, real

    def __eq__(self, other: object) -> bool:
        return self._number == getattr(other, "_number", other)

    def __lt__(self, other: Any) -> bool:
        return self._number < getattr(other, "_number", other)

    def __hash__(self) -> int:
        return hash(self._number)

    def __add__(self, offset: int) -> Address:
        return Address(self._number + offset, lambda: self._real() + offset)

    def __sub__(self, other: Address | int) -> Address | int:
        return self._number - other._number if isinstance(other, Address) else self + -other

    def __mod__(self, alignment: int) -> int:
        return self._number % alignment

    def __format__(self, spec: str) -> str:
        return format(self._number, spec)

    def __repr__(self) -> str:
        return repr(self._number)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (self._number,)

    def __index__(self) -> int:
        return self._real()

    __radd__, _as_parameter_ = __add__, property(__index__)


def take(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    weight = weight_behind(args[0])
    assert weight
    if func.__name__ == "__get__" and weight.device.type != "cuda":
        raise AttributeError("__cuda_array_interface__")  # NumPy's and CuPy's hasattr probes must not gather.

    def on(whole: Callable[[Weight], Tensor]) -> Any:
        return func(view_in(args[0], whole(weight)), *args[1:], **kwargs)

    if name in _POINTERS and not callers.calls_foreign_code():
        return Address(on(_addresses), lambda: on(_exposed))
    return on(_addresses if name in _STORAGES and callers.only_measures_storage() else _exposed)


def expire() -> None:
    """Before a model runs or steps: store what was written through the pointers, and free their memory."""
    if exposed := Weights.current.exposed:
        try:
            write.keep_pointer_writes(sorted(exposed, key=lambda weight: weight.id))
        finally:
            exposed.clear()


def _exposed(weight: Weight) -> Tensor:
    if weight not in (exposed := Weights.current.exposed):
        if exposed and weight.numel + sum(other.numel for other in exposed) > LIMIT:
            raise UnsupportedError(
                "code has taken raw pointers to more partitioned weights than can be kept whole at once.\n"
                "Take each inside `with ds_peft_patch.gathered(weight):`."
            )
        (whole,) = gather.read([weight], "taking the pointer of a partitioned weight")
        exposed[weight] = (whole := whole.clone()), partials.fingerprint(whole)
    return exposed[weight][0]


def _addresses(weight: Weight) -> Tensor:
    """Memory that is never touched, and so costs only its addresses. Weights that share shards share it."""
    weight = min(weight.twins or [weight], key=lambda twin: twin.id)
    memory = weight.addresses
    if memory is None or memory.dtype != weight.dtype or memory.untyped_storage().nbytes() != weight.nbytes:
        weight.addresses = weight.data.new_empty(weight.shape, device="cpu")
    return weight.addresses
