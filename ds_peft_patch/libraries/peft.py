"""PEFT's `save_pretrained`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_peft_patch.adapters import state
from ds_peft_patch.saving.save import Save
from ds_peft_patch.weights.finding import first_sharded
from ds_peft_patch.wrapping import Call

if TYPE_CHECKING:
    from peft import PeftModel


def save(call: Call[None], model: PeftModel, folder: str, is_main_process: bool) -> None:
    if not first_sharded(model):
        return call()
    reads = state.needed(model, call.get("selected_adapters") or model.peft_config, call.get("state_dict"))
    with state.undisturbed(model, reads):
        return Save(folder, lambda path, _: call(save_directory=path), reads=reads, willing=is_main_process).run()
