"""safetensors takes a raw pointer to each tensor that it saves, and those would keep the whole model on the device."""

from __future__ import annotations

from ds_peft_patch.patches import SAFETENSORS_SAVE
from ds_peft_patch.weights.alias import Intercepted
from ds_peft_patch.weights.tensor import snapshots
from ds_peft_patch.weights.tensor.export import on_cpu
from ds_peft_patch.wrapping import Call, T


# At import, as a script may keep its own reference to them.
@SAFETENSORS_SAVE.wraps("safetensors.torch:save_file", at_import=True, aliases=True)
@SAFETENSORS_SAVE.wraps("safetensors.torch:save", at_import=True, aliases=True)
def _save(call: Call[T], tensors: dict[str, object]) -> T:
    if not isinstance(tensors, dict) or not any(isinstance(value, Intercepted) for value in tensors.values()):
        return call()
    with snapshots.of_one_step(tensors):
        tensors = {key: on_cpu(value) if isinstance(value, Intercepted) else value for key, value in tensors.items()}
    return call(tensors=tensors)
