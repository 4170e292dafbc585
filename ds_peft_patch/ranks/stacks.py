"""Where a rank is in the user's source, for error messages."""

from __future__ import annotations

import os
import sys
import threading
import traceback

_LIBRARIES = {"ds_peft_patch", "torch", "deepspeed", "peft", "transformers", "accelerate", "diffusers", "trl"}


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
