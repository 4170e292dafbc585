"""Keeping torch.compile out of the plugin's own code. Under `engine.compile()`, it would trace our rounds and fail."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ds_peft_patch.patches import TORCH_COMPILE
from ds_peft_patch.weights import weight_of
from ds_peft_patch.wrapping import Call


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


@TORCH_COMPILE.wraps("torch._dynamo.variables.builder:VariableBuilder.mark_static_input", optional=True)
def _mark_static(call: Call[None], builder: Any, /, value: object) -> None:
    """Dynamo marks a module's weights in the graph. It fails on a released one that it has taken for a plain object."""
    seen = builder.tx.output.side_effects
    if not weight_of(value) or value not in seen or hasattr(seen[value], "proxy"):
        call()
