"""LoRA through Trainer, in bf16 with CPU offload: train or resume, save the adapter, merge, save the model.

torchrun --nproc-per-node 2 examples/trainer_lora.py MODEL OUT [STEPS]
"""

import sys
from pathlib import Path

import deepspeed
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import ds_peft_patch  # noqa: F401


def main(name: str, out: str, steps: str = "20") -> None:
    args = TrainingArguments(
        out,
        deepspeed=str(Path(__file__).with_name("zero3_offload.json")),
        bf16=True,
        use_cpu=deepspeed.get_accelerator().device_name() == "cpu",
        max_steps=int(steps),
        save_steps=2,
        save_total_limit=2,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        report_to=[],
    )
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.bfloat16),
        LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    ids = AutoTokenizer.from_pretrained(name)("every rank holds a part of each weight").input_ids
    trainer = Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids}] * 64)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out) if Path(out).is_dir() else None)
    trainer.save_model(f"{out}/adapter")
    model.merge_and_unload().save_pretrained(f"{out}/merged")


if __name__ == "__main__":
    main(*sys.argv[1:])
