"""Who is asking. DeepSpeed's own code must go on seeing placeholders, so an access looks up the stack for its caller.

A switch at DeepSpeed's entry points cannot be made complete. The ways in are hundreds of methods of the engine, the
optimizer and their subclasses, closures on each parameter, module and autograd hooks, and free functions, and every
release adds some. The switch would also have to go off wherever DeepSpeed calls back: a forward, the user's optimizer
and scheduler, `Module.apply`, state-dict hooks. One missed way in would have DeepSpeed overwrite a weight when it means
to free it, and one missed way out would show the user an empty tensor. Both are silent. So `weight.placeholders` is
entered beforehand only around DeepSpeed's busiest code, and around other libraries' code that is written for it.
"""

from __future__ import annotations

import functools
import sys
from enum import Enum, auto
from types import FrameType

_PARTITIONING = "deepspeed.runtime.zero.partition_parameters"
# Code that works on a tensor for whoever has called it.
_AGENTS = (
    "torch", "copy", "contextlib", "ds_peft_patch", "deepspeed.comm", "deepspeed.utils.nvtx",
    "deepspeed.runtime.zero.linear", "deepspeed.checkpoint.utils", "deepspeed.runtime.utils",
)  # fmt: skip
# Dynamo's guards look at the real tensor, so its tracing must too.
_COMPILER = ("torch._dynamo.", "torch._subclasses.", "torch.fx.")
_CONSTRUCTORS = ("wrapped_fn", "new_tensor", "wrapper")  # what zero.Init puts around those of tensors and of modules
_MODES = ("__torch_function__", "__torch_dispatch__")  # of profilers and the like
_INTO_MODEL = ("_call_impl", "_engine_run_backward")  # Below these runs the model, even if it is all torch's code.
# Libraries' helpers that take a pointer only to see which tensors share memory.
_COMPARING = {
    "safetensors": ("storage_ptr", "storage_size", "_end_ptr", "_is_complete", "_filter_shared_not_shared"),
    "huggingface_hub": (
        "storage_ptr", "_get_unique_id", "get_torch_storage_size", "_end_ptr", "_is_complete",
        "_filter_shared_not_shared",
    ),
    "accelerate": ("id_tensor_storage",),
    "peft": ("_unload_and_optionally_merge",),
}  # fmt: skip


class _Role(Enum):
    AGENT = auto()
    DEEPSPEED = auto()
    USER = auto()


def is_deepspeed() -> bool:
    return _is_deepspeed(_principal())


def gathers_by_hand() -> bool:
    """Inside DeepSpeed's gather: whether the user has called `param.all_gather()`."""
    frame = _principal()
    while frame and _module(frame) == _PARTITIONING:
        frame = _principal(frame.f_back)
    return not _is_deepspeed(frame)


def only_compares_pointers() -> bool:
    frame = _principal()
    return frame is not None and frame.f_code.co_name in _COMPARING.get(_module(frame).partition(".")[0], ())


def _principal(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame that acts for itself. None stands for the model."""
    frame = frame or sys._getframe(2)
    while frame:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        passes_on = name in _MODES or (name in _CONSTRUCTORS and module == _PARTITIONING)
        if _role(module) is not _Role.AGENT and not passes_on:
            return frame
        frame = None if name in _INTO_MODEL else frame.f_back
    return None


def _is_deepspeed(frame: FrameType | None) -> bool:
    return frame is not None and _role(_module(frame)) is _Role.DEEPSPEED


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@functools.cache
def _role(module: str | None) -> _Role:
    dotted = f"{module}."
    if dotted.startswith(_COMPILER) and dotted != "torch._dynamo.eval_frame.":
        return _Role.DEEPSPEED
    if any(dotted.startswith(f"{agent}.") for agent in _AGENTS):
        return _Role.AGENT
    return _Role.DEEPSPEED if dotted.startswith("deepspeed.") else _Role.USER
