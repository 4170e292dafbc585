"""An accelerate loop: LoRA on EasyAnimate's transformer, beside a frozen Qwen2-VL encoder that has no engine.

torchrun --nproc-per-node 2 examples/easyanimate_lora.py TRANSFORMER ENCODER OUT [STEPS]

The batches are random, in place of a VAE's latents and a tokenized caption.
"""

import sys

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from diffusers import EasyAnimateTransformer3DModel
from peft import LoraConfig, get_peft_model
from transformers import Qwen2VLForConditionalGeneration

import ds_peft_patch  # noqa: F401

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7}}


def main(transformer_path: str, encoder_path: str, out: str, steps: str = "20") -> None:
    on_cpu = deepspeed.get_accelerator().device_name() == "cpu"
    accelerator = Accelerator(
        cpu=on_cpu,
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=CONFIG),
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo" if on_cpu else None)],
    )
    device = accelerator.device
    encoder = Qwen2VLForConditionalGeneration.from_pretrained(encoder_path, torch_dtype=torch.float32)
    encoder.requires_grad_(False).to(device)
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        transformer = EasyAnimateTransformer3DModel.from_pretrained(transformer_path)
    adapted = get_peft_model(transformer, LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimizer = torch.optim.AdamW([param for param in adapted.parameters() if param.requires_grad], lr=1e-3)
    model, optimizer = accelerator.prepare(adapted, optimizer)

    torch.manual_seed(accelerator.process_index)
    for _ in range(int(steps)):
        caption = torch.randint(3, 80, (1, 8), device=device)
        with torch.no_grad():
            text = encoder(input_ids=caption, output_hidden_states=True).hidden_states[-2]
        latents = torch.randn(1, transformer.config.in_channels, 2, 8, 8, device=device)
        noise = torch.randn_like(latents)
        prediction = model(latents + noise, torch.rand(1, device=device) * 1000, encoder_hidden_states=text).sample
        accelerator.backward((prediction - noise[:, : prediction.shape[1]]).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    if accelerator.is_main_process:
        adapted.save_pretrained(f"{out}/adapter")
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main(*sys.argv[1:])
