"""LoRA with Unsloth's loader, fused functions and kernels, under Trainer. It takes Trainer's flags."""

from unsloth import FastLanguageModel  # isort: skip

import torch
import transformers as tf
from datasets import load_dataset

TOKENS = 4  # Triton's interpreter takes a token at a time.


def collate(rows):
    ids = tokenizer([row["chosen"] for row in rows], truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    return {"input_ids": ids, "labels": ids}


(args,) = tf.HfArgumentParser(tf.TrainingArguments).parse_args_into_dataclasses()
args.remove_unused_columns, args.prediction_loss_only = False, True
model, tokenizer = FastLanguageModel.from_pretrained(
    "decoder", max_seq_length=32, dtype=torch.float32, load_in_4bit=False, device_map=None
)
model = FastLanguageModel.get_peft_model(model, r=8, use_gradient_checkpointing=False)
assert model.model.model.layers[0].self_attn.apply_o.__name__ == "apply_lora_o", "the fused functions are off"
data = load_dataset("preferences")
trainer = tf.Trainer(model, args, collate, data["train"], data["test"])
trainer.train()
trainer.save_model()
