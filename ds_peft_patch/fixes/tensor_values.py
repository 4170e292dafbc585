"""Inside zero.Init, `torch.Tensor([0.5])` crashes and `torch.Tensor([2])` is garbage: a list is taken for a shape."""

from __future__ import annotations

from collections.abc import Callable

import numpy
from torch import Tensor

from ds_peft_patch.patches import TENSOR_VALUES
from ds_peft_patch.wrapping import Call


@TENSOR_VALUES.wraps("deepspeed:runtime.zero.partition_parameters.get_new_tensor_fn_for_dtype")
def _taking_values(call: Call[Callable[..., Tensor]]) -> Callable[..., Tensor]:
    new = call()

    def construct(cls: type, *args: object, **kwargs: object) -> Tensor:
        if len(args) != 1 or type(args[0]) not in (list, tuple, numpy.ndarray):
            return new(cls, *args, **kwargs)
        return new(cls, 0, **kwargs).new_tensor(args[0])

    return construct
