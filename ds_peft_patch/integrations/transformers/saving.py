"""transformers' `save_pretrained`, which writes the placeholders, or drops them as tensors that share memory."""

from __future__ import annotations

from ds_peft_patch.integrations.peft import members
from ds_peft_patch.patches import MODEL_SAVE
from ds_peft_patch.saving.save import Save
from ds_peft_patch.upstream import (
    PreTrainedModel,
)
from ds_peft_patch.weights import first_weight, gather
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, replaced

_MAY_SAVE = "should_save_on_this_rank"


@MODEL_SAVE.wraps("transformers.modeling_utils:PreTrainedModel.save_pretrained")
def _save(call: Call[None], model: PreTrainedModel, /, save_directory: str, state_dict: StateDict | None) -> None:
    if not first_weight(model):
        return call()

    def write(path: str, state: StateDict | None) -> None:
        # Under ZeRO-3, 5.x notes the key conversions that it tried, not those that it used, and would undo them all.
        with replaced(model, "_weight_conversions", None), replaced(model, _MAY_SAVE, lambda *_, **__: willing):
            call(save_directory=path, state_dict=state_dict if state is None else state)

    willing = call.get("is_main_process")
    if "is_main_process" not in call.kwargs:  # 5.x writes on rank 0 only, but a rank that is named needs its own copy.
        willing = getattr(model, _MAY_SAVE, bool)(willing)
    job = Save(
        save_directory, write, part_size=call.get("max_shard_size"), willing=willing, uploads=call.get("push_to_hub")
    )
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved, through PEFT.
        job.reads = members.needed(model, model.peft_config, state_dict)
    else:
        job.state = gather.with_parameters(model, state_dict)
    return job.run()
