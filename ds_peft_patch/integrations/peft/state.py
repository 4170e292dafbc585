"""An adapter's state dict and its save, which gather the adapter and nothing else."""

from __future__ import annotations

from contextlib import ExitStack

from peft.utils import save_and_load
from torch import Tensor, nn

from ds_peft_patch.integrations.peft.members import needed, undisturbed
from ds_peft_patch.patches import PEFT_SAVE, PEFT_STATE_DICT, TRUE_WEIGHTS
from ds_peft_patch.saving.save import Save
from ds_peft_patch.step.engineless import bypassing_engine
from ds_peft_patch.weights import Hold, first_weight, gather, weight_of, weights_in
from ds_peft_patch.weights.alias import weight_behind
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, replaced

_WHAT = "reading the adapter"
_FILTER = "_filter_state_dict_for_adapter_name"


@PEFT_STATE_DICT.wraps("peft:get_peft_model_state_dict", at_import=True, aliases=True)
def _whole_adapter(
    call: Call[StateDict], model: nn.Module, state_dict: StateDict | None, adapter_name: str
) -> StateDict:
    """PEFT picks its entries from `state_dict()`. Further ones, such as biases, are gathered afterwards."""
    if call.get("unwrap_compiled"):
        model = getattr(model, "_orig_mod", model)
    if not first_weight(model):
        return call()
    with ExitStack() as stack:
        weights = needed(model, [adapter_name], state_dict)
        stack.enter_context(undisturbed(model, weights))
        stack.enter_context(gather.pinned(weights or weights_in(model)[:1], _WHAT))
        is_prompt = model.peft_config[adapter_name].is_prompt_learning
        if is_prompt or not TRUE_WEIGHTS.on:  # PEFT computes on some tuners' own parameters.
            stack.enter_context(gather.held(weights, _WHAT, Hold.COMPUTE))
        if is_prompt:
            # PEFT runs the prompt encoder, and the engine must not see a call that other ranks may not make.
            stack.enter_context(bypassing_engine(model.prompt_encoder[adapter_name]))
        if len(model.peft_config) == 1 and hasattr(save_and_load, _FILTER):
            # With no other adapter it drops nothing, yet takes time quadratic in the layers: longer than the gather.
            stack.enter_context(replaced(save_and_load, _FILTER, lambda state_dict, *_, **__: state_dict))
        values = {id(w.param): value for w, value in zip(weights, gather.read(weights, _WHAT), strict=True)}
        state = {
            key: value.detach() if isinstance(value, Tensor) and not weight_of(value) else values.get(id(value), value)
            for key, value in gather.with_parameters(model, state_dict).items()
        }
        selected = call(state_dict=state)
        intercepted = {key: value for key, value in selected.items() if weight_behind(value)}
        return selected | gather.whole_state(intercepted, _WHAT)


@PEFT_SAVE.wraps("peft:PeftModel.save_pretrained")
def _save(call: Call[None], model: nn.Module, /, save_directory: str, is_main_process: bool) -> None:
    """Every rank would gather the adapter, and write over the others."""
    if not first_weight(model):
        return call()
    reads = needed(model, call.get("selected_adapters") or model.peft_config, call.get("state_dict"))
    with undisturbed(model, reads):
        job = Save(save_directory, lambda path, _: call(save_directory=path), reads=reads, willing=is_main_process)
        return job.run()
