"""What the patches of several libraries share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ds_peft_patch import zero

Original = Callable[..., Any]


def with_true_shapes(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that counts the parameters of `model` or compares their shapes, and would see placeholders."""
    with zero.shards.true_shapes(model):
        return original(model, *args, **kwargs)
