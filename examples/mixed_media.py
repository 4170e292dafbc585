"""Video-LLaVA on batches in which one rank has an image while another has a video, with no dummy inputs.

torchrun --nproc-per-node 2 examples/mixed_media.py MODEL OUT [STEPS]

The batches are random, in place of a processor's.
"""

import random
import sys

import deepspeed
import torch
from peft import LoraConfig, get_peft_model
from transformers import VideoLlavaForConditionalGeneration
from transformers.integrations import HfDeepSpeedConfig

import ds_peft_patch  # noqa: F401

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**7},
}


def batch(config, kind: str) -> dict[str, torch.Tensor]:
    size, ids, pixels = config.vision_config.image_size, [5, 6, 7], {}
    patches = (size // config.vision_config.patch_size) ** 2
    if kind == "image":
        ids += [config.image_token_index] * patches
        pixels = {"pixel_values_images": torch.randn(1, 3, size, size)}
    elif kind == "video":
        ids += [config.video_token_index] * 8 * (patches + 1)
        pixels = {"pixel_values_videos": torch.randn(1, 8, 3, size, size)}
    tokens = torch.tensor([[*ids, 8, 9]])
    return {"input_ids": tokens, "labels": tokens, **pixels}


def main(name: str, out: str, steps: str = "20") -> None:
    deepspeed.init_distributed()
    _partition_on_load = HfDeepSpeedConfig(CONFIG)
    base = VideoLlavaForConditionalGeneration.from_pretrained(name, torch_dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-3)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]

    draw = random.Random(engine.global_rank)
    for _ in range(int(steps)):
        inputs = batch(base.config, draw.choice(["text", "image", "video"]))
        engine.backward(engine(**{key: value.to(engine.device) for key, value in inputs.items()}).loss)
        engine.step()
    model.save_pretrained(f"{out}/adapter")


if __name__ == "__main__":
    main(*sys.argv[1:])
