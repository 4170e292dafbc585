"""What only knowledge of an architecture gives. Importing a file here registers its entry."""

from ds_peft_patch.architectures import easyanimate, llama, qwen2_vl, video_llava
