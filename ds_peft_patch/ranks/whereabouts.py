"""Where this rank is: in its sequence of collectives, and in the user's source."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from typing import Any

import torch.distributed as dist

_LIBRARIES = {"ds_peft_patch", "torch", "deepspeed", "peft", "transformers", "accelerate", "diffusers", "trl"}


class Odometer:
    """Counts the collectives that this rank has entered on all groups of exactly these ranks.

    DeepSpeed works on clones of the world group too, so one group's number is not enough.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = set(ranks)
        self._counts: dict[str, int] = {}  # by name, so that a destroyed group keeps its count
        self.point_to_point = 0  # gloo numbers sends and receives too, which only some ranks take part in

    def covers(self, group: Any) -> bool:
        return dist.distributed_c10d._world.pg_group_ranks.get(group, {}).keys() == self._ranks

    def read(self) -> int:
        for group in list(dist.distributed_c10d._world.pg_group_ranks):
            if self.covers(group):
                with contextlib.suppress(RuntimeError):  # Not every backend counts; waits then end by the clock.
                    self._counts[group.group_name] = group._get_sequence_number_for_group()
        return sum(self._counts.values()) - self.point_to_point


def describe_main_thread() -> tuple[str, str]:
    """The library call that the main thread is in, if any, and the user's line that made it."""
    call = ""
    for frame, line in traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0)):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            return call, f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        name = frame.f_code.co_name
        if package in _LIBRARIES - {"ds_peft_patch"} and "wrap" not in name and not name.startswith("_"):
            call = f"{'dist' if 'distributed' in frame.f_globals['__name__'] else package}.{name}"
    return call, "end of script"
