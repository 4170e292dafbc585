"""LoRA in a LightningModule that loads its model in `configure_model`, as Lightning advises for ZeRO-3."""

import argparse
import json
from pathlib import Path

import lightning
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


class DeepSpeedOnAnyDevice(DeepSpeedStrategy):
    """Lightning's own refuses all but CUDA devices, and needs a device with an index."""

    root_device = torch.device("cpu", 0)
    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        reset_seed()
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Tuner(lightning.LightningModule):
    def configure_model(self):
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained("decoder"), LoraConfig(r=4))

    def training_step(self, ids, _):
        return self.model(input_ids=ids, labels=ids).loss

    def validation_step(self, ids, _):
        self.log("eval_loss", self.model(input_ids=ids, labels=ids).loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir")
    parser.add_argument("--deepspeed")
    args = parser.parse_args()
    lightning.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained("decoder")
    rows = map(json.loads, Path("preferences/train.jsonl").read_text().splitlines())
    batches = torch.utils.data.DataLoader([torch.tensor(tokenizer(row["prompt"]).input_ids) for row in rows])
    strategy = "ddp"
    if args.deepspeed:
        strategy = DeepSpeedOnAnyDevice(stage=3, process_group_backend="gloo")
        strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    trainer = lightning.Trainer(devices=2, strategy=strategy, max_epochs=1, default_root_dir=args.output_dir)
    trainer.fit(tuner := Tuner(), batches, batches)
    if trainer.is_global_zero:
        tuner.model.save_pretrained(args.output_dir)


main()
