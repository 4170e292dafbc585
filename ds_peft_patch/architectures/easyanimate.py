"""EasyAnimate's transformer, in diffusers and in the original repository. Optional inputs have their own layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ds_peft_patch import saving, zero
from ds_peft_patch.architectures.registry import register_architecture
from ds_peft_patch.patching import replaced


def save_whole_weights(original: Callable[..., None], network: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    """The repository's own LoRA network saves its `state_dict()`, in which every matrix is empty."""
    params = zero.shards.partitioned_in(network)
    if not params:
        return original(network, file, *args, **kwargs)

    def write(path: str) -> None:
        state = zero.reads.whole_state(network.state_dict(keep_vars=True), "saving the LoRA network", "cpu")
        with replaced(network, "state_dict", lambda: state):
            original(network, path, *args, **kwargs)

    return saving.staging.save_file(params, file, write)


register_architecture(
    "easyanimate",
    models=["EasyAnimateTransformer3DModel"],
    blocks=["EasyAnimateTransformerBlock", "EasyAnimateDiTBlock"],  # diffusers' name, and the repository's
    patches={"easyanimate.utils.lora_utils:LoRANetwork.save_weights": save_whole_weights},
)
