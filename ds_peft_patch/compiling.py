"""Keeping torch.compile out of the plugin's own code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def untraced(rules: ModuleType) -> Iterator[None]:
    """Dynamo compiles every frame that runs under a compiled model, unless its folder is on this list."""
    before = len(rules.SKIP_DIRS)
    for part in ("ranks", "weights", "tensors", "engine", "patches"):
        rules.add(f"ds_peft_patch.{part}")
    ours = rules.SKIP_DIRS[before:]
    try:
        yield
    finally:
        rules.SKIP_DIRS[:] = [folder for folder in rules.SKIP_DIRS if folder not in ours]
        rules._recompile_re()
