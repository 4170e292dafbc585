"""Qwen2-VL: the vision tower runs once for images, once for videos, and not at all for text."""

from ds_peft_patch.architectures.registry import register_architecture

register_architecture(
    "qwen2_vl",
    models=["Qwen2VLModel", "Qwen2VLForConditionalGeneration"],
    blocks=["Qwen2VLDecoderLayer", "Qwen2VLVisionBlock", "PatchMerger"],
)
