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
import traceback
from enum import Enum, auto
from types import FrameType, FunctionType, ModuleType

import torch

_PARTITIONING = "deepspeed.runtime.zero.partition_parameters"
# Code that works on a tensor for whoever has called it.
_AGENTS = (
    "torch", "copy", "contextlib", "pickle", "dill", "ds_peft_patch", "deepspeed.comm", "deepspeed.utils.nvtx",
    "deepspeed.runtime.zero.linear", "deepspeed.checkpoint.utils", "deepspeed.runtime.utils",
    "deepspeed.utils.zero_to_fp32",
)  # fmt: skip
# Dynamo's guards look at the real tensor, so its tracing must too.
_COMPILER = ("torch._dynamo.", "torch._subclasses.", "torch.fx.")
_CONSTRUCTORS = ("wrapped_fn", "new_tensor", "wrapper")  # what zero.Init puts around those of tensors and of modules
_MODES = ("__torch_function__", "__torch_dispatch__")  # of profilers and the like
_INTO_MODEL = ("_call_impl", "_engine_run_backward")  # Below these runs the model, even if it is all torch's code.
_OPTIMIZER_SETUP = ("__init__", "add_param_group")
_HASHERS = ("datasets.utils._dill.", "datasets.fingerprint.", "joblib.hashing.")
_FOREIGN = {"ctypes", "_ctypes", "cffi", "_cffi_backend", "triton", "cupy", "numba", "cuda", "pycuda", "warp"}
_MEASURES = {"data_ptr", "nbytes", "size", "_cdata", "device", "resize_"}


class Role(Enum):
    AGENT = auto()
    DEEPSPEED = auto()
    HASHER = auto()
    USER = auto()


def role() -> Role:
    """Of the innermost code that acts for itself."""
    return _role(_module(frame)) if (frame := _principal()) else Role.USER


def is_deepspeed() -> bool:
    return role() is Role.DEEPSPEED


def gathers_by_hand() -> bool:
    """Inside DeepSpeed's gather: whether the user has called `param.all_gather()`."""
    frame = _principal()
    while frame and _module(frame) == _PARTITIONING:
        frame = _principal(frame.f_back)
    return not frame or _role(_module(frame)) is not Role.DEEPSPEED


def builds_optimizer() -> bool:
    """Whether an optimizer's constructor is running. DeepSpeed gives it flat shards later, and ignores this state."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name in _OPTIMIZER_SETUP)
    return any(isinstance(frame.f_locals.get("self"), torch.optim.Optimizer) for frame in frames)


def calls_foreign_code() -> bool:
    """Whether the caller, or a function that it names, uses a library that reads memory through plain integers."""
    frame = _principal()
    if not frame or _module(frame).partition(".")[0] in _FOREIGN:
        return bool(frame)
    while frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back  # from a comprehension or a lambda
    named = [*map(frame.f_globals.get, frame.f_code.co_names), *frame.f_locals.values()]
    helpers = [value for value in named if type(value) is FunctionType]
    named += [helper.__globals__.get(name) for helper in helpers for name in helper.__code__.co_names]
    packages = {_package_of(value) for value in named}
    return not _FOREIGN.isdisjoint(packages) or "ctypes" in frame.f_code.co_names


def only_measures_storage() -> bool:
    frame = _principal()
    return frame is not None and not _MEASURES.isdisjoint(frame.f_code.co_names) and not calls_foreign_code()


def _package_of(value: object) -> str:
    name = vars(value).get("__name__") if type(value) is ModuleType else type(value).__module__
    return str(name).partition(".")[0]


def _principal(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame that acts for itself. None stands for the model."""
    frame = frame or sys._getframe(2)
    while frame:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        passes_on = name in _MODES or (name in _CONSTRUCTORS and module == _PARTITIONING)
        if _role(module) is not Role.AGENT and not passes_on:
            return frame
        frame = None if name in _INTO_MODEL else frame.f_back
    return None


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@functools.cache
def _role(module: str | None) -> Role:
    dotted = f"{module}."
    if dotted.startswith(_COMPILER) and dotted != "torch._dynamo.eval_frame.":
        return Role.DEEPSPEED
    if dotted.startswith(_HASHERS):
        return Role.HASHER
    if any(dotted.startswith(f"{agent}.") for agent in _AGENTS):
        return Role.AGENT
    return Role.DEEPSPEED if dotted.startswith("deepspeed.") else Role.USER
