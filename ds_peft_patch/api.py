"""Whole weights for code that reads or writes them by hand. Each function imports its code, which needs torch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, device, nn


def gathered(
    obj: nn.Module | Tensor | Iterable[nn.Module | Tensor], write: bool = False
) -> AbstractContextManager[None]:
    """Make the parameters of `obj` whole inside a `with` block. Re-entrant, also inside `GatheredParameters`.

    With `write=True` every rank must enter. Changes are kept when the block ends, or dropped if it raises on any rank.
    """
    from ds_peft_patch.weights.finding import weights_in
    from ds_peft_patch.weights.gather import held
    from ds_peft_patch.weights.weight import Hold
    from ds_peft_patch.weights.write import editing

    _make_state()
    if write:
        return editing(weights_in(obj), f"editing a {type(obj).__name__} in gathered(write=True)")
    return held(weights_in(obj), f"gathering a {type(obj).__name__}", Hold.READ)


def unpartitioned() -> AbstractContextManager[None]:
    """Models that are built or loaded inside it are whole, whatever ZeRO-3 config or `zero.Init` is live."""
    from ds_peft_patch.weights import construction

    return construction.unpartitioned()


def full_state_dict(module: nn.Module, *, trainable_only: bool = False, device: str | device = "cpu") -> dict[str, Any]:
    """`module.state_dict()` with whole tensors, copied to `device` one at a time.

    Every rank that calls it gets the result, so call it on one rank for a large model.
    """
    from ds_peft_patch.weights.gather import whole_state

    _make_state()
    state = module.state_dict(keep_vars=True)
    if trainable_only:
        state = {key: value for key, value in state.items() if getattr(value, "requires_grad", False)}
    return whole_state(state, f"reading the state dict of a {type(module).__name__}", device)


def _make_state() -> None:
    """These functions work while the patches are off, too."""
    from ds_peft_patch.core import Core

    Core.get()
