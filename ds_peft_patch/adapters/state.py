"""An adapter's state dict, gathering the adapter and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from peft.utils import save_and_load
from torch import Tensor, nn

from ds_peft_patch.patching import replaced
from ds_peft_patch.zero import engines, reads, shards

_WHAT = "reading the adapter"
_FILING = (nn.ModuleDict, nn.ParameterDict)
_FILTER = "_filter_state_dict_for_adapter_name"


def adapter_members(model: nn.Module, names: Iterable[str]) -> list[Any]:
    """The modules and parameters that PEFT files under these adapters' names. Some tuners compute on them to save."""
    names, members = set(names), []
    for module in shards.modules_under([model]):
        if isinstance(module, _FILING):
            filed = [*module._modules.items(), *module._parameters.items()]
            members += [member for name, member in filed if name in names]
    return members


def needed(model: nn.Module, names: Iterable[str], given: Mapping[str, Any] | None) -> list[Tensor]:
    """The partitioned parameters that saving these adapters is sure to read."""
    names = list(names)
    params = shards.partitioned_in(adapter_members(model, names))
    if given is None or any(model.peft_config[name].is_prompt_learning for name in names if name in model.peft_config):
        return params
    unfilled = {id(value) for value in reads.with_marks(model, given).values()}
    return [param for param in params if id(param) in unfilled]


def adapter_state(
    model: nn.Module, name: str, given: Mapping[str, Any] | None, select: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """`select` is PEFT's own choice of entries. Placeholders that it picks, such as biases, are gathered afterwards."""
    with ExitStack() as stack:
        stack.enter_context(reads.held(needed(model, [name], given), _WHAT, commits=None))
        if model.peft_config[name].is_prompt_learning:
            # PEFT runs the prompt encoder, and the engine must not see a call that other ranks may not make.
            stack.enter_context(engines.unhooked(model.prompt_encoder[name]))
        if len(model.peft_config) == 1 and hasattr(save_and_load, _FILTER):
            # With no other adapter it drops nothing, yet takes time quadratic in the layers: longer than the gather.
            stack.enter_context(replaced(save_and_load, _FILTER, lambda state_dict, *_, **__: state_dict))
        state = {
            key: value.detach() if isinstance(value, Tensor) and not shards.is_missing(value) else value
            for key, value in reads.with_marks(model, given).items()
        }
        selected = select(state)
        left = {key: value for key, value in selected.items() if shards.is_partitioned(value)}
        return selected | reads.whole_state(left, _WHAT)
