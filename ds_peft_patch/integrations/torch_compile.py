"""Keeping torch.compile out of the plugin's own code. Under `engine.compile()`, it would trace our rounds and fail."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ds_peft_patch.patches import TORCH_COMPILE


@TORCH_COMPILE.installs("torch._dynamo", uses=[f"trace_rules.{name}" for name in ("SKIP_DIRS", "add", "_recompile_re")])
@contextmanager
def _untraced() -> Iterator[None]:
    """Dynamo compiles every frame that runs under a compiled model, unless its folder is on this list."""
    from torch._dynamo import trace_rules

    before = len(trace_rules.SKIP_DIRS)
    for part in ("ranks", "weights", "step"):
        trace_rules.add(f"ds_peft_patch.{part}")
    ours = trace_rules.SKIP_DIRS[before:]
    try:
        yield
    finally:
        trace_rules.SKIP_DIRS[:] = [folder for folder in trace_rules.SKIP_DIRS if folder not in ours]
        trace_rules._recompile_re()
