"""Writes a tiny EasyAnimate pipeline, of the classes in the checkout that is its argument, with images and videos."""

import json
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import cv2
import inputs
import numpy as np
import torch
import transformers as tf
from diffusers import FlowMatchEulerDiscreteScheduler
from easyanimate.models import AutoencoderKLMagvit, EasyAnimateTransformer3DModel


def write_pipeline(folder):
    vocabulary = json.loads(Path("decoder/tokenizer.json").read_text())["model"]["vocab"]
    Path("vocab.json").write_text(json.dumps(vocabulary))
    Path("merges.txt").touch()
    encoder = tf.Qwen2VLConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=44,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        **dict.fromkeys(["image_token_id", "video_token_id", "vision_start_token_id"], 1),
        rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
    )
    torch.manual_seed(0)
    parts = {
        "tokenizer": tf.Qwen2Tokenizer("vocab.json", "merges.txt", chat_template="{{ messages[0].content[0].text }}"),
        "text_encoder": tf.Qwen2VLForConditionalGeneration(encoder),
        "scheduler": FlowMatchEulerDiscreteScheduler(),
        "transformer": EasyAnimateTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=16,
            in_channels=9,
            out_channels=4,
            patch_size=2,
            num_layers=2,
            time_embed_dim=16,
            text_embed_dim=32,
            text_embed_dim_t5=None,
        ),
        "vae": AutoencoderKLMagvit(
            block_out_channels=[8] * 4,
            down_block_types=["SpatialDownBlock3D", *["SpatialTemporalDownBlock3D"] * 3],
            up_block_types=["SpatialUpBlock3D", *["SpatialTemporalUpBlock3D"] * 3],
            layers_per_block=1,
            norm_num_groups=2,
            mid_block_use_attention=False,
            spatial_group_norm=True,
            slice_mag_vae=False,
            cache_mag_vae=True,
            mini_batch_encoder=4,
            mini_batch_decoder=1,
        ),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)


def write_media(folder):
    folder.mkdir()
    index = []
    for number, frames in enumerate(np.random.default_rng(0).integers(256, size=(4, 12, 32, 32, 3), dtype=np.uint8)):
        cv2.imwrite(folder / f"{number}.png", frames[0])
        video = cv2.VideoWriter(folder / f"{number}.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 8, (32, 32))
        for frame in frames:
            video.write(frame)
        video.release()
        index += [
            {"file_path": f"{number}.{end}", "text": f"{kind} {number}", "type": kind}
            for kind, end in (("image", "png"), ("video", "mp4"))
        ]
    (folder / "index.json").write_text(json.dumps(index))


inputs.write(Path())
write_pipeline(Path("easyanimate"))
write_media(Path("media"))
