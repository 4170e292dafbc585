"""A wrapper that passes attributes on to the module inside it shares that module's backward hooks and counters.

0.17 and 0.18 ask `hasattr` whether a module has its hooks, and so crash on PEFT's `modules_to_save`. The wrapper that
`torch.compile` makes passes on writes too, so in all releases the module inside loses its own parameters.
"""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager, nullcontext

from ds_peft_patch.patches import WRAPPER_HOOKS
from ds_peft_patch.step import hooks
from ds_peft_patch.wrapping import replaced

_BACKWARD_MARKS = ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt")


@WRAPPER_HOOKS.installs("deepspeed")
def _own_marks() -> AbstractContextManager[None]:
    from deepspeed.runtime.zero import parameter_offload

    register = getattr(parameter_offload.DeepSpeedZeRoOffload, "_register_deepspeed_module", None)
    asks = register and "hasattr" in inspect.unwrap(register).__code__.co_names
    return replaced(parameter_offload, "hasattr", _has_own) if asks else nullcontext()


@WRAPPER_HOOKS.installs("torch._dynamo", uses=["eval_frame.OptimizedModule._opt_mod_attributes"])
def _own_marks_when_compiled() -> AbstractContextManager[None]:
    from torch._dynamo.eval_frame import OptimizedModule

    own = {*OptimizedModule._opt_mod_attributes, *hooks.MARKS, "_parameters"}
    return replaced(OptimizedModule, "_opt_mod_attributes", own)


def _has_own(owner: object, name: str) -> bool:
    return name in vars(owner) if name in _BACKWARD_MARKS else hasattr(owner, name)
