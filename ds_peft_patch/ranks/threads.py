"""A rank's threads: which of them runs the job, and where it is in the user's source."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from ds_peft_patch.errors import warn_once

_LIBRARIES = {"ds_peft_patch", "torch", "deepspeed", "peft", "transformers", "accelerate", "diffusers", "trl"}
THREAD_PREFIX = "ds_peft_patch"


class Threads:
    current: ClassVar[Threads]

    def __init__(self) -> None:
        self.trainer = threading.main_thread().ident or 0  # the thread that last partitioned a weight or ran an engine
        self.running = threading.RLock()  # held while an engine runs, or another thread keeps its weights whole


class ThreadState(threading.local):
    """What the current thread is in the middle of. Each part of the package has a subclass, and one instance of it."""

    instances: ClassVar[list[ThreadState]] = []

    def __new__(cls) -> Any:
        cls.instances.append(state := super().__new__(cls))
        return state


class _InRounds(ThreadState):
    def __init__(self) -> None:
        self.agreed: list[object] = []  # the channels of the open sections in which ranks are known to do the same
        self.writes = 0  # a `Writing`, inside a block that changes shards
        self.deferring = 0  # depth of sections that signal handlers must not interrupt
        self.signals: list[tuple[float, Callable[[], object]]] = []  # the handlers that wait, each since when


thread = _InRounds()


@contextmanager
def afresh() -> Iterator[None]:
    """Run a block as a thread that is in the middle of nothing."""
    before = [(state, dict(vars(state))) for state in ThreadState.instances]
    for state, _ in before:
        type(state).__init__(state)
    try:
        yield
    finally:
        for state, values in before:
            vars(state).update(values)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_our_thread() -> bool:
    return threading.current_thread().name.startswith(THREAD_PREFIX)


def are_others() -> bool:
    """Whether the program has a thread beside this one."""
    return sum(not each.name.startswith(THREAD_PREFIX) for each in threading.enumerate()) > 1


def is_background_thread() -> bool:
    """Whether this thread runs beside the one that builds and trains the models. On a GPU, backward has its own."""
    me = threading.get_ident()
    return me != Threads.current.trainer and me != _trainer() and not thread.writes and not in_backward()


def whereabouts() -> tuple[str, str]:
    """The library call that this rank is in, if any, and the user's line that made it."""
    ours = is_our_thread() or in_backward()
    call = ""
    top = sys._current_frames().get(_trainer() if ours else threading.get_ident())
    for frame, line in traceback.walk_stack(top) if top else ():
        module = frame.f_globals.get("__name__", "")
        package, name = module.partition(".")[0], frame.f_code.co_name
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            return call, f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        if package in _LIBRARIES - {"ds_peft_patch"} and "wrap" not in name and not name.startswith("_"):
            call = f"{'dist' if 'distributed' in module else package}.{name}"
    return call, "end of script"


def warn_at_line(message: str) -> None:
    """Once for each of the user's lines."""
    warn_once(f"{whereabouts()[1]}: {message}")


def doing(what: str) -> str:
    """Completes "rank 0 is ...". `what` is the plugin's own name for it, if it has one."""
    call, line = whereabouts()
    return f"{what or (f'in {call}' if call else 'elsewhere')} ({line})"


def names_of(ranks: Sequence[int], members: Sequence[int]) -> str:
    """Such as "ranks 0, 1", for places in `ranks`."""
    return ("rank " if len(members) == 1 else "ranks ") + ", ".join(str(ranks[member]) for member in members)


def is_in_collective() -> bool:
    """Whether the training thread is in the code that starts one of DeepSpeed's or torch's, or waits for it."""
    frame = sys._current_frames().get(_trainer())
    while frame and frame.f_globals.get("__name__", "").startswith("ds_peft_patch"):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.startswith(("torch.distributed.distributed_c10d", "deepspeed.comm", "deepspeed.runtime.zero"))


def _trainer() -> int:
    """Once that thread has ended, the main one takes over."""
    trainer = Threads.current.trainer
    return trainer if trainer in sys._current_frames() else threading.main_thread().ident or 0
