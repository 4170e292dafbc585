"""Video-LLaVA: one tower for images and one for videos, of the same size, each run only if the batch needs it."""

from ds_peft_patch.architectures.registry import register_architecture

register_architecture(
    "video_llava",
    models=["VideoLlavaModel", "VideoLlavaForConditionalGeneration"],
    blocks=["CLIPEncoderLayer", "VideoLlavaMultiModalProjector"],
)
