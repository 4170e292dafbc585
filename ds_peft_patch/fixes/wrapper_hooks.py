"""0.17 and 0.18 crash on PEFT's `modules_to_save`, for lack of `ds_grads_remaining`.

They ask `hasattr` whether a module has its backward hooks. PEFT's wrappers pass that on to the module inside, and so
would share its hooks and its counter.
"""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager, nullcontext

from ds_peft_patch.patches import WRAPPER_HOOKS
from ds_peft_patch.wrapping import replaced

_BACKWARD_MARKS = ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt")


@WRAPPER_HOOKS.installs("deepspeed")
def _own_marks() -> AbstractContextManager[None]:
    from deepspeed.runtime.zero import parameter_offload

    register = getattr(parameter_offload.DeepSpeedZeRoOffload, "_register_deepspeed_module", None)
    asks = register and "hasattr" in inspect.unwrap(register).__code__.co_names
    return replaced(parameter_offload, "hasattr", _has_own) if asks else nullcontext()


def _has_own(owner: object, name: str) -> bool:
    return name in vars(owner) if name in _BACKWARD_MARKS else hasattr(owner, name)
