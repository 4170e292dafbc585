"""What only knowledge of an architecture gives. These are the built-in entries."""

from ds_peft_patch.architectures.registry import register_architecture

# Dense and text-only.
register_architecture(
    "llama",
    models=["LlamaModel", "LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaForTokenClassification"],
    blocks=["LlamaDecoderLayer"],
    uniform=True,
)
# The vision tower runs once for images, once for videos, and not at all for text.
register_architecture(
    "qwen2_vl",
    models=["Qwen2VLModel", "Qwen2VLForConditionalGeneration"],
    blocks=["Qwen2VLDecoderLayer", "Qwen2VLVisionBlock", "PatchMerger"],
)
# One tower for images and one for videos, of the same size, each run only if the batch needs it.
register_architecture(
    "video_llava",
    models=["VideoLlavaModel", "VideoLlavaForConditionalGeneration"],
    blocks=["CLIPEncoderLayer", "VideoLlavaMultiModalProjector"],
)
# Optional inputs have their own layers.
register_architecture(
    "easyanimate",
    models=["EasyAnimateTransformer3DModel"],
    blocks=["EasyAnimateTransformerBlock", "EasyAnimateDiTBlock"],  # diffusers' name, and the original repository's
)
