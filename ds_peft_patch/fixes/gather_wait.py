"""Older releases wait only for a gather's last transfer, which gloo may finish first, and give all the first dtype."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from torch import nn

from ds_peft_patch.patches import GATHER_WAIT
from ds_peft_patch.upstream import INIT
from ds_peft_patch.weights.streams import accelerator
from ds_peft_patch.wrapping import Call


@GATHER_WAIT.wraps(f"{INIT}._allgather_params_coalesced")
def gather_completely(call: Call[None], param_list: list[nn.Parameter]) -> None:
    risky = accelerator().is_synchronized_device() or len({param.ds_tensor.dtype for param in param_list}) > 1
    for batch in [[param] for param in param_list] if risky and _waits_for_last_only(call.function) else [param_list]:
        call(param_list=batch)


@functools.cache
def _waits_for_last_only(gather: Callable[..., None]) -> bool:
    try:
        return "launch_handles[-1].wait()" in inspect.getsource(gather)
    except OSError:
        return True
