"""Creating and combining adapters on partitioned layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from ds_peft_patch.adapters import state
from ds_peft_patch.engine import tracking
from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.weights import construction, convert, gather, write
from ds_peft_patch.weights.finding import first_sharded, sharded, sharded_in
from ds_peft_patch.weights.param import seeing_placeholders
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from peft import PeftConfig


def build_whole(call: Call[T], owner: nn.Module) -> T:
    """Inside zero.Init, partition a new adapter only once PEFT has initialized it."""
    if not (init := construction.active_init()):
        return call()
    with construction.deferred(init, owner if "_modules" in vars(owner) else call.get("model"), owner):
        result = call()
    tracking.adopt_tree(owner)
    return result


def check_targets(call: Call[None], tuner: BaseTuner, config: PeftConfig, model: nn.Module) -> None:
    """Refuse what cannot work before the first layer is replaced."""
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and tuner._check_target_module_exists(config, name):
            refuse_attention(module)
    call()


def refuse_attention(base: nn.Module) -> None:
    if isinstance(base, nn.MultiheadAttention) and first_sharded(base):
        raise UnsupportedError(
            "PEFT adapts nn.MultiheadAttention by replacing its parameters in every forward, which ZeRO-3 cannot "
            "follow.\nTarget its feed-forward layers, or an attention that is built from nn.Linear."
        )


def adapt_layer(call: Call[T], config: PeftConfig, target: nn.Module) -> T:
    """A tuner may read the layer that it wraps, as DoRA does, or change it, as PiSSA does."""
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if _needs_only_sizes(config, base):
        return call()
    with write.editing(sharded_in(target), f"adding an adapter to a {type(base).__name__}", likely=False):
        return call()


def upcast(call: Call[None], tuner: BaseTuner, name: str) -> None:
    """PEFT's upcast of an adapter to fp32, which would cast only placeholders or replace them by empty parameters."""
    members = set(sharded_in(state.adapter_members(tuner, [name])))
    slots = [
        (module, key, weight, weight.dtype)
        for module in tuner.modules()
        for key, param in module._parameters.items()
        if (weight := sharded(param)) and weight in members
    ]
    with seeing_placeholders():
        call()
    wider = {}
    for module, key, weight, dtype in slots:
        wanted = module._parameters.get(key).dtype
        module._parameters[key], weight.data = weight.param, weight.data.to(dtype)
        if wanted != dtype and not weight.engine:  # An engine has settled on its dtypes.
            wider[weight] = wanted
    convert.cast(wider, "upcasting the adapter")


def copy_token_rows(call: Call[None], layer: BaseTunerLayer) -> None:
    if not (weights := sharded_in(layer.get_base_layer())):
        return call()
    with (
        gather.held(weights, "creating trainable tokens"),
        replaced(layer, "_collect_token_weights", lambda weight, rows, *_: weight[rows].clone()),
    ):
        return call()


def _needs_only_sizes(config: PeftConfig, base: nn.Module) -> bool:
    if type(config) is not LoraConfig or not isinstance(base, nn.Linear | nn.Embedding | Conv1D):
        return False
    variants = [value for name, value in vars(config).items() if name.endswith("_config") and name != "runtime_config"]
    tied = getattr(config, "ensure_weight_tying", False)
    return config.init_lora_weights in (True, False, "gaussian") and not (config.use_dora or tied or any(variants))
