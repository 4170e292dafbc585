"""LoRA with Liger's kernels, and its fused cross-entropy or DPO loss. It takes `sft` or `dpo`, then Trainer's flags."""

import sys

import torch
import transformers as tf
from datasets import load_dataset
from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
from peft import LoraConfig, get_peft_model

TOKENS = 4  # Triton's interpreter takes a token at a time.


class DPOTrainer(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        """The fused loss takes the output head's weight, outside any forward."""
        ids, head = inputs["input_ids"], self.model.get_output_embeddings().weight
        with torch.no_grad(), self.model.disable_adapter():
            reference = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
        hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
        loss, _ = LigerFusedLinearDPOLoss(compiled=False)(head, hidden, ids[:, 1:].contiguous(), None, reference, head)
        return (loss, {}) if return_outputs else loss


def collate(rows):
    texts = [row[answer] for answer in (("chosen", "rejected") if is_dpo else ("chosen",)) for row in rows]
    ids = tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    return {"input_ids": ids, "labels": ids}


is_dpo = sys.argv.pop(1) == "dpo"
(args,) = tf.HfArgumentParser(tf.TrainingArguments).parse_args_into_dataclasses()
args.remove_unused_columns, args.prediction_loss_only = False, True
tf.set_seed(args.seed)
tokenizer, base = tf.AutoTokenizer.from_pretrained("decoder"), tf.AutoModelForCausalLM.from_pretrained("decoder")
model = get_peft_model(base, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
data = load_dataset("preferences")
trainer = (DPOTrainer if is_dpo else tf.Trainer)(model, args, collate, data["train"], data["test"])
trainer.train()
trainer.save_model()
