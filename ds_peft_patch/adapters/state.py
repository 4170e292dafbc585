"""An adapter's state dict, gathering the adapter and nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

from peft.utils import save_and_load
from torch import Tensor, nn

from ds_peft_patch.engine import hooks
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import gather
from ds_peft_patch.weights.alias import weight_behind
from ds_peft_patch.weights.finding import first_sharded, modules_under, sharded, sharded_among, sharded_in
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.weights.param import ShardedParam
from ds_peft_patch.wrapping import Call, replaced

_WHAT = "reading the adapter"
_FILING = (nn.ModuleDict, nn.ParameterDict)
_FILTER = "_filter_state_dict_for_adapter_name"


def adapter_members(model: nn.Module, names: Iterable[str]) -> list[nn.Module | nn.Parameter]:
    """The modules and parameters that PEFT files under these adapters' names. Some tuners compute on them to save."""
    names, members = set(names), []
    for module in modules_under([model]):
        if isinstance(module, _FILING):
            filed = [*module._modules.items(), *module._parameters.items()]
            members += [member for name, member in filed if name in names]
    return members


def needed(model: nn.Module, names: Iterable[str], given: Mapping[str, object] | None) -> list[ShardedParam]:
    """The weights that saving these adapters is sure to read."""
    names = list(names)
    weights = sharded_in(adapter_members(model, names))
    if given is None or any(model.peft_config[name].is_prompt_learning for name in names if name in model.peft_config):
        return weights
    unfilled = set(sharded_among(gather.with_parameters(model, given).values()))
    return [weight for weight in weights if weight in unfilled]


def undisturbed(model: nn.Module, weights: Sequence[ShardedParam]) -> AbstractContextManager[None]:
    """For a read that will hold `weights` gathered. Enter it before any pin, which a forward that writes waits for."""
    holds = not runtime.intercept or any(config.is_prompt_learning for config in model.peft_config.values())
    return gather.engines_kept_out(weights if holds else [], _WHAT)


def whole_adapter(call: Call[StateDict], model: nn.Module, given: Mapping[str, object] | None, name: str) -> StateDict:
    """PEFT makes its own choice of entries. Placeholders that it picks, such as biases, are gathered afterwards."""
    if call.get("unwrap_compiled"):
        model = getattr(model, "_orig_mod", model)
    if not first_sharded(model):
        return call()
    with ExitStack() as stack:
        weights = needed(model, [name], given)
        stack.enter_context(undisturbed(model, weights))
        stack.enter_context(gather.pinned(weights or sharded_in(model)[:1], _WHAT))
        is_prompt = model.peft_config[name].is_prompt_learning
        if is_prompt or not runtime.intercept:  # PEFT computes on some tuners' own parameters.
            stack.enter_context(gather.held(weights, _WHAT, stores=None))
        if is_prompt:
            # PEFT runs the prompt encoder, and the engine must not see a call that other ranks may not make.
            stack.enter_context(hooks.bypassed(model.prompt_encoder[name]))
        if len(model.peft_config) == 1 and hasattr(save_and_load, _FILTER):
            # With no other adapter it drops nothing, yet takes time quadratic in the layers: longer than the gather.
            stack.enter_context(replaced(save_and_load, _FILTER, lambda state_dict, *_, **__: state_dict))
        values = {id(w.param): value for w, value in zip(weights, gather.read(weights, _WHAT), strict=True)}
        state = {
            key: value.detach() if isinstance(value, Tensor) and not sharded(value) else values.get(id(value), value)
            for key, value in gather.with_parameters(model, given).items()
        }
        selected = call(state_dict=state)
        lazy = {key: value for key, value in selected.items() if weight_behind(value)}
        return selected | gather.whole_state(lazy, _WHAT)
