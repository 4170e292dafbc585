"""The short way to compute with released weights whose values are at hand. A LoRA step goes it thousands of times.

It does what `Weight.fill`, `hold`, `let_go` and `release` do in the usual case, and leaves every other case to them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ds_peft_patch.weights.shards import raw
from ds_peft_patch.weights.weight import PIN, Hold, Weight

_SET_DATA, _ADD, _CLEAR = torch._C.TensorBase.data.__set__, set.add, set.clear


def swap_in(weights: Sequence[Weight], values: Mapping[int, Tensor]) -> tuple[list[Weight], Sequence[Weight]]:
    """Returns those that are now under `Hold.COMPUTE`, and the others. `values` is by id."""
    if not weights or not values:
        return [], weights
    swapped, others, compute = [], [], Hold.COMPUTE
    released, whole = weights[0].statuses["NOT_AVAILABLE"], weights[0].statuses["AVAILABLE"]
    with raw():
        for weight in weights:
            param, users, value = weight.param, weight.interceptor, values.get(weight.id)
            if value is None or param.ds_status is not released or users is None or users.in_use:
                others.append(weight)
                continue
            _SET_DATA(param, value)
            param.ds_status = whole
            weight.holds.append(compute)
            if weight.engine_ref:
                _ADD(param.ds_active_sub_modules, PIN)
            param.__class__ = users.ordinary
            users.in_use, users.version = True, param._version
            swapped.append(weight)
    return swapped, others


def swap_out(weights: Sequence[Weight]) -> list[Weight]:
    """Release what `swap_in` has taken. Returns those that it leaves held, as there is more to do for them."""
    if not weights:
        return []
    others, released = [], weights[0].statuses["NOT_AVAILABLE"]
    with raw():
        for weight in weights:
            param, users, empty = weight.param, weight.interceptor, weight.placeholder
            if (
                users is None
                or empty is None
                or len(weight.holds) > 1
                or len(users) > (PIN in users)
                or weight.merged
                or users.tracked
                or users.version != param._version
                or empty.dtype is not param.dtype
            ):
                others.append(weight)
                continue
            weight.holds.clear()
            _CLEAR(param.ds_active_sub_modules)
            users.in_use = False
            param.__class__ = users.intercepting
            _SET_DATA(param, empty)
            param.ds_status = released
    return others
