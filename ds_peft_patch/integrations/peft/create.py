"""Creating and combining adapters on partitioned layers."""

from __future__ import annotations

from collections.abc import Iterator

from peft import LoraConfig, PeftConfig
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_peft_patch.integrations.peft.members import INJECT, TUNER, adapter_members, refuse_attention
from ds_peft_patch.patches import PEFT_CREATE
from ds_peft_patch.step import engineless
from ds_peft_patch.weights import Hold, construction, convert, gather, placeholders, weight_of, weights_in, write
from ds_peft_patch.wrapping import Call, T, replaced


@PEFT_CREATE.wraps("peft:PeftModel.__init__")
@PEFT_CREATE.wraps("peft:PeftModel.add_adapter")
@PEFT_CREATE.wraps(f"peft:{INJECT}")
def _build_whole(call: Call[T], owner: nn.Module, /) -> T:
    """Inside zero.Init, PEFT would zero a placeholder and leave LoRA's B random. Partition the adapter afterwards."""
    if not (init := construction.active_init()):
        return call()
    with construction.deferred(init, owner if "_modules" in vars(owner) else call.get("model"), owner):
        result = call()
    engineless.adopt_tree(owner)
    return result


@PEFT_CREATE.wraps(f"{TUNER}._prepare_model", subclasses=INJECT)
def _check_targets(call: Call[None], tuner: BaseTuner, config: PeftConfig, model: nn.Module, /) -> None:
    """Refuse what cannot work before the first layer is replaced."""
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and tuner._check_target_module_exists(config, name):
            refuse_attention(module)
    call()


@PEFT_CREATE.wraps(f"{TUNER}._create_and_replace", subclasses=INJECT)
def _adapt_layer(call: Call[T], _: BaseTuner, config: PeftConfig, __: str, target: nn.Module, /) -> T:
    """A tuner may read the layer that it wraps, as DoRA does, or change it, as PiSSA does."""
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if _needs_only_sizes(config, base):
        return call()
    with write.editing(weights_in(target), f"adding an adapter to a {type(base).__name__}", likely=False):
        return call()


@PEFT_CREATE.wraps(f"{TUNER}._cast_adapter_dtype", subclasses=INJECT)
def _upcast(call: Call[None], tuner: BaseTuner, /, adapter_name: str) -> None:
    """PEFT's upcast of an adapter to fp32, which would cast only placeholders or replace them by empty parameters."""
    members = set(weights_in(adapter_members(tuner, [adapter_name])))
    if not members:
        return call()
    slots = [
        (module, key, weight, weight.dtype)
        for module in tuner.modules()
        for key, param in module._parameters.items()
        if (weight := weight_of(param)) and weight in members
    ]
    with placeholders(list(members)):
        call()
    wider = {}
    for module, key, weight, dtype in slots:
        wanted = module._parameters.get(key).dtype
        module._parameters[key], weight.data = weight.param, weight.data.to(dtype)
        if wanted != dtype and not weight.engine:  # An engine has settled on its dtypes.
            wider[weight] = wanted
    convert.cast(wider, "upcasting the adapter")
    return None


@PEFT_CREATE.wraps("peft:utils.integrations.gather_params_ctx", aliases=True)
def _gather_if_partitioned(
    call: Call[T], param: Tensor | Iterator[Tensor], modifier_rank: int | None, fwd_module: nn.Module | None
) -> T:
    """PEFT gathers only while transformers' global ZeRO-3 config is live, which plain zero.Init does not set."""
    from deepspeed.runtime.zero import GatheredParameters

    params = list(param) if isinstance(param, Iterator) else param
    if not weights_in(params):
        return call(param=params)
    return GatheredParameters(params, modifier_rank=modifier_rank, fwd_module=fwd_module)


@PEFT_CREATE.wraps("peft.tuners.trainable_tokens.layer:TrainableTokensLayer.update_layer")
def _copy_token_rows(call: Call[None], layer: BaseTunerLayer, /) -> None:
    """PEFT's own route for ZeRO-3 demands CUDA, and is taken by the global config, also for a whole table."""
    with (
        gather.held(weights_in(layer.get_base_layer()), "creating trainable tokens", Hold.READ),
        replaced(layer, "_collect_token_weights", lambda weight, rows, *_: weight[rows].clone()),
    ):
        return call()


def _needs_only_sizes(config: PeftConfig, base: nn.Module) -> bool:
    if type(config) is not LoraConfig or not isinstance(base, nn.Linear | nn.Embedding | Conv1D):
        return False
    variants = [value for name, value in vars(config).items() if name.endswith("_config") and name != "runtime_config"]
    tied = getattr(config, "ensure_weight_tying", False)
    return config.init_lora_weights in (True, False, "gaussian") and not (config.use_dora or tied or any(variants))
