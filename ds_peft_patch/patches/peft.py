"""Patches of PEFT. Tuners are patched through their base classes, so one that PEFT adds later is covered too."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ds_peft_patch import adapters, libraries, weights
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from torch import Tensor, nn

    from ds_peft_patch.weights.gather import StateDict

_TUNER = "peft:tuners.tuners_utils.BaseTuner"
_LAYER = "peft:tuners.tuners_utils.BaseTunerLayer"
_INJECT = "tuners.tuners_utils.BaseTuner.inject_adapter"  # It imports some tuners, and uses all.


@names.PEFT_MERGE.wraps(f"{_LAYER}.merge", subclasses=_INJECT)
def merge_layer(call: Call[None], layer: BaseTunerLayer, /) -> None:
    """PEFT adds an empty delta to an empty weight, raises nothing, and returns the untrained model."""
    adapters.merge.merge_layer(call, layer)


@names.PEFT_MERGE.wraps(f"{_LAYER}.unmerge", subclasses=_INJECT)
def unmerge_layer(call: Call[None], layer: BaseTunerLayer, /) -> None:
    """The same in reverse."""
    adapters.merge.unmerge_layer(call, layer)


@names.PEFT_MERGE.wraps(f"{_TUNER}.merge_and_unload", subclasses=_INJECT)
@names.PEFT_MERGE.wraps(f"{_TUNER}.merge_adapter", subclasses=_INJECT)
def merge_model(call: Call[T], tuner: BaseTuner, /) -> T:
    """Ranks need to agree only once, and can gather many layers' adapters at a time."""
    return adapters.merge.merge_model(call, tuner)


@names.PEFT_MERGE.wraps(f"{_TUNER}.unmerge_adapter", subclasses=_INJECT)
def unmerge_model(call: Call[T], tuner: BaseTuner, /) -> T:
    """The same in reverse."""
    return adapters.merge.unmerge_model(call, tuner)


@names.PEFT_CREATE.wraps(f"{_TUNER}._prepare_model", subclasses=_INJECT)
def check_targets(call: Call[None], tuner: BaseTuner, config: PeftConfig, model: nn.Module, /) -> None:
    """Some targets cannot work under ZeRO-3."""
    adapters.create.check_targets(call, tuner, config, model)


@names.PEFT_CREATE.wraps(f"{_TUNER}._create_and_replace", subclasses=_INJECT)
def adapt_layer(call: Call[T], _: BaseTuner, config: PeftConfig, __: str, target: nn.Module, /) -> T:
    """A tuner may read or change the layer that it wraps."""
    return adapters.create.adapt_layer(call, config, target)


@names.PEFT_CREATE.wraps(f"{_TUNER}._cast_adapter_dtype", subclasses=_INJECT)
def upcast_adapter(call: Call[None], tuner: BaseTuner, /, adapter_name: str) -> None:
    """It would cast only the placeholders."""
    adapters.create.upcast(call, tuner, adapter_name)


@names.PEFT_CREATE.wraps("peft:PeftModel.__init__")
@names.PEFT_CREATE.wraps("peft:PeftModel.add_adapter")
@names.PEFT_CREATE.wraps(f"peft:{_INJECT}")
def build_whole(call: Call[T], owner: nn.Module, /) -> T:
    """Inside zero.Init, PEFT would zero a placeholder and leave LoRA's B random."""
    return adapters.create.build_whole(call, owner)


@names.PEFT_CREATE.wraps("peft:utils.integrations.gather_params_ctx", aliases=True)
def gather_by_parameter(
    call: Call[AbstractContextManager[None]], param: Tensor, modifier_rank: int | None, fwd_module: nn.Module | None
) -> AbstractContextManager[None]:
    """PEFT gathers only while transformers' global ZeRO-3 config is live, which plain zero.Init does not set."""
    return weights.contexts.gather_if_partitioned(call, param, modifier_rank, fwd_module)


@names.PEFT_CREATE.wraps("peft.tuners.trainable_tokens.layer:TrainableTokensLayer.update_layer")
def copy_token_rows(call: Call[None], layer: BaseTunerLayer, /) -> None:
    """PEFT's own route for ZeRO-3 demands CUDA, and is taken by the global config."""
    adapters.create.copy_token_rows(call, layer)


@names.PEFT_EDIT.wraps("peft.utils.hotswap:hotswap_adapter_from_state_dict", aliases=True)
def hotswap(call: Call[T], model: nn.Module) -> T:
    """It swaps whole tensors, and DeepSpeed's attributes would go with them."""
    return adapters.edit.hotswap(call, model)


@names.PEFT_EDIT.wraps("peft.tuners.cpt.model:CPTEmbedding.forward")
@names.PEFT_EDIT.wraps("peft:tuners.oft.layer.Linear.forward")
@names.PEFT_EDIT.wraps("peft:tuners.oft.layer.Conv2d.forward")
@names.PEFT_EDIT.wraps("peft:tuners.oft.layer.Embedding.forward", optional=True)
def project_in_forward(call: Call[T], module: nn.Module, /) -> T:
    """CPT and constrained OFT project their weights as they run, and DeepSpeed drops that with the gathered copy."""
    return adapters.edit.project(call, module)


@names.PEFT_STATE_DICT.wraps("peft:get_peft_model_state_dict", aliases=True)
def whole_adapter(
    call: Call[StateDict], model: nn.Module, state_dict: StateDict | None, adapter_name: str
) -> StateDict:
    """PEFT picks its entries from `state_dict()`, where they are empty."""
    return adapters.state.whole_adapter(call, model, state_dict, adapter_name)


@names.PEFT_SAVE.wraps("peft:PeftModel.save_pretrained")
def save_adapter(call: Call[None], model: PeftModel, /, save_directory: str, is_main_process: bool) -> None:
    """Every rank would gather the adapter, and write over the others."""
    libraries.peft.save(call, model, save_directory, is_main_process)
