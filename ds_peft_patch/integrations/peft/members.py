"""Which modules and weights make up an adapter. It imports nothing of PEFT's, so any integration may use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from torch import nn

from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.patches import TRUE_WEIGHTS
from ds_peft_patch.weights import Weight, first_weight, gather, modules_under, weights_among, weights_in

TUNER = "peft:tuners.tuners_utils.BaseTuner"
INJECT = "tuners.tuners_utils.BaseTuner.inject_adapter"  # It imports some tuners, and uses all.
_FILING = (nn.ModuleDict, nn.ParameterDict)


def adapter_members(model: nn.Module, names: Iterable[str]) -> list[nn.Module | nn.Parameter]:
    """The modules and parameters that PEFT files under these adapters' names. Some tuners compute on them to save."""
    names, members = set(names), []
    for module in modules_under([model]):
        if isinstance(module, _FILING):
            filed = [*module._modules.items(), *module._parameters.items()]
            members += [member for name, member in filed if name in names]
    return members


def needed(model: nn.Module, names: Iterable[str], given: Mapping[str, object] | None) -> list[Weight]:
    """The weights that saving these adapters is sure to read."""
    names = list(names)
    weights = weights_in(adapter_members(model, names))
    if given is None or any(model.peft_config[name].is_prompt_learning for name in names if name in model.peft_config):
        return weights
    unfilled = set(weights_among(gather.with_parameters(model, given).values()))
    return [weight for weight in weights if weight in unfilled]


def undisturbed(model: nn.Module, weights: Sequence[Weight]) -> AbstractContextManager[None]:
    """For a read that will hold `weights` whole. Enter it before any pin, which a forward that writes waits for."""
    holds = not TRUE_WEIGHTS.on or any(config.is_prompt_learning for config in model.peft_config.values())
    return gather.engines_kept_out(weights if holds else [], "reading the adapter")


def refuse_attention(base: nn.Module) -> None:
    if isinstance(base, nn.MultiheadAttention) and first_weight(base):
        raise UnsupportedError(
            "PEFT adapts nn.MultiheadAttention by replacing its parameters in every forward, which ZeRO-3 cannot "
            "follow.\nTarget its feed-forward layers, or an attention that is built from nn.Linear."
        )
