"""Whole weights for code that reads or writes them by hand."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ds_peft_patch import libraries, weights

if TYPE_CHECKING:
    from torch import Tensor, device, nn


def gathered(
    obj: nn.Module | Tensor | Iterable[nn.Module | Tensor], write: bool = False
) -> AbstractContextManager[None]:
    """Make the parameters of `obj` whole inside a `with` block. Re-entrant, also inside `GatheredParameters`.

    With `write=True` every rank must enter. Changes are kept when the block ends, or dropped if it raises on any rank.
    """
    found = weights.finding.sharded_in(obj)
    if write:
        return weights.write.editing(found, f"editing a {type(obj).__name__} in gathered(write=True)")
    return weights.gather.held(found, f"gathering a {type(obj).__name__}")


def unpartitioned() -> AbstractContextManager[None]:
    """Models that are built or loaded inside it are whole, whatever ZeRO-3 config or `zero.Init` is live."""
    return libraries.pretrained.unpartitioned()


def full_state_dict(module: nn.Module, *, trainable_only: bool = False, device: str | device = "cpu") -> dict[str, Any]:
    """`module.state_dict()` with whole tensors, copied to `device` one at a time.

    Every rank that calls it gets the result, so call it on one rank for a large model.
    """
    state = module.state_dict(keep_vars=True)
    if trainable_only:
        state = {key: value for key, value in state.items() if getattr(value, "requires_grad", False)}
    return weights.gather.whole_state(state, f"reading the state dict of a {type(module).__name__}", device)
