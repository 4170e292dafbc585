"""TRL's DPO, with a deep copy of the partitioned model as the reference.

torchrun --nproc-per-node 2 examples/dpo.py MODEL OUT [STEPS]
"""

import copy
import sys
from pathlib import Path

import deepspeed
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import ds_peft_patch  # noqa: F401


def main(name: str, out: str, steps: str = "20") -> DPOTrainer:
    args = DPOConfig(
        out,
        deepspeed=str(Path(__file__).with_name("zero3.json")),
        bf16=False,
        use_cpu=deepspeed.get_accelerator().device_name() == "cpu",
        max_steps=int(steps),
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    base = AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.float32)
    reference = copy.deepcopy(base).requires_grad_(False)
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    pair = {"prompt": "every rank holds", "chosen": " a part of each weight", "rejected": " each weight"}
    trainer = DPOTrainer(
        model,
        reference,
        args=args,
        train_dataset=Dataset.from_list([pair] * 64),
        processing_class=AutoTokenizer.from_pretrained(name),
    )
    # One parameter group: DeepSpeed 0.16 drops Trainer's empty second one, and the scheduler then fails.
    trained = [param for param in model.parameters() if param.requires_grad]
    trainer.optimizer_cls_and_kwargs = torch.optim.AdamW, {"params": trained, "lr": args.learning_rate}
    trainer.train()
    trainer.save_model(f"{out}/adapter")
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
