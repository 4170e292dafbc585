"""A diffusion script's validation: in the middle of training, one rank builds a pipeline and samples from it."""

import diffusers
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same

Pipeline = diffusers.EasyAnimatePipeline


def pipeline():
    blocks = {"down_block_types": ["SpatialDownBlock3D"] * 2, "up_block_types": ["SpatialUpBlock3D"] * 2}
    vae = diffusers.AutoencoderKLMagvit(**blocks, block_out_channels=[8, 8], latent_channels=4, norm_num_groups=2)
    return Pipeline(vae, tiny.qwen2_vl(), None, tiny.easyanimate(), diffusers.FlowMatchEulerDiscreteScheduler())


def loss(model, step, rank):
    video, text = tiny.noise(1, 4, 1, 8, 8, seed=7 * step + rank), tiny.noise(1, 3, 32)
    return model(video, tiny.noise(1), encoder_hidden_states=text)[0].square().mean()


def validate(path, trained, vae):
    """The steps of EasyAnimate's `log_validation`. The pipeline loads a text encoder of its own."""
    transformer = type(trained).from_pretrained(path, subfolder="transformer")
    transformer.load_state_dict(trained.state_dict())
    given = {"transformer": transformer, "vae": vae.to(torch.float32), "tokenizer": None}
    built = Pipeline.from_pretrained(path, **given).to(tiny.device())
    with torch.no_grad():
        text = built.text_encoder(input_ids=tiny.ids(), output_hidden_states=True).hidden_states[-1]
    prompt = {"prompt_embeds": text, "prompt_attention_mask": torch.ones_like(tiny.ids()), "guidance_scale": 1}
    options = {"num_frames": 1, "height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
    return built(**prompt, **options, generator=torch.Generator().manual_seed(0)).frames


@pytest.mark.zero3(world_size=2)
def test_one_rank_validates_between_steps(job):
    path = job.save(pipeline())
    plain, ours = (Pipeline.from_pretrained(path, tokenizer=None).to(tiny.device()) for _ in range(2))
    job.partition(ours.vae.requires_grad_(False))
    engine = job.engine(ours.transformer)
    for _ in range(2):
        job.train_plain(plain.transformer, loss, steps=1)
        job.train(engine, loss, steps=1)
        if job.rank == 0:
            want = validate(path, plain.transformer, plain.vae)
            with job.zero3():
                same(validate(path, ours.transformer, ours.vae), want, 1e-4)
        dist.barrier()
