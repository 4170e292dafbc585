"""State dicts that a thread takes and saves while another trains. They hold one step, or are refused."""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch import nn

from ds_peft_patch.patches import TRUE_WEIGHTS
from ds_peft_patch.ranks.threads import is_background_thread
from ds_peft_patch.weights import gather
from ds_peft_patch.weights.alias import Alias, tensors_in, weight_behind
from ds_peft_patch.weights.finding import weight_of
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.weights.state import thread
from ds_peft_patch.weights.tensor import export
from ds_peft_patch.weights.weight import State, shows_placeholders
from ds_peft_patch.wrapping import Call, T


@TRUE_WEIGHTS.wraps("torch:nn.Module._save_to_state_dict")
def _add_aliases(call: Call[None], module: nn.Module, /, destination: StateDict, prefix: str, keep_vars: bool) -> None:
    """A weight that the engine is using would give its whole copy, which is about to go or to be outdated."""
    call()
    if keep_vars or shows_placeholders() or not is_background_thread():
        return
    for name, param in module._parameters.items():
        if (weight := weight_of(param)) and prefix + name in destination and weight.state is not State.OPEN:
            destination[prefix + name] = Alias.of(weight)
            if next(iter(thread.unread.values()), None) is not None:  # Those are of an earlier state dict.
                thread.unread.clear()
            thread.unread[weight.id] = None


def of_one_step(saved: object) -> AbstractContextManager[None]:
    """Around the reads of the weights and aliases in `saved`."""
    tensors = tensors_in(saved) if is_background_thread() else []
    return gather.pinned([weight for weight in map(weight_behind, tensors) if weight], "saving weights")


@TRUE_WEIGHTS.wraps("torch:serialization._save")
@TRUE_WEIGHTS.wraps("torch:serialization._legacy_save")
def _save_one_step(call: Call[T], obj: object) -> T:
    """`torch.save` reads one weight after another. It must stay itself, as programs pickle references to it."""
    with of_one_step(obj):
        _values = export.bring_to_cpu(_entries(obj, 3))  # The pickler would keep them all until its end too.
        return call()


def _entries(value: object, depth: int) -> list[Alias]:
    """Those of the state dicts in a checkpoint. It may hold anything else too, even itself."""
    if isinstance(value, dict) and depth:
        return [alias for item in value.values() for alias in _entries(item, depth - 1)]
    return [value] if isinstance(value, Alias) else []
