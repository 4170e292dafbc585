"""EasyAnimate's transformer, in diffusers and in the original repository. Optional inputs have their own layers."""

from ds_peft_patch.architectures.registry import register_architecture

register_architecture(
    "easyanimate",
    models=["EasyAnimateTransformer3DModel"],
    blocks=["EasyAnimateTransformerBlock", "EasyAnimateDiTBlock"],  # diffusers' name, and the repository's
)
