"""A user's script that knows nothing of the plugin, for test_launchers.py. It saves on rank 0 while rank 1 exits."""

import os
import sys
import time
from pathlib import Path

import deepspeed
import torch
from peft import LoraConfig, get_peft_model

vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None


def main(folder):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Sequential(torch.nn.Embedding(9, 5), torch.nn.Linear(5, 3))
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["1"]))
    model(torch.tensor([1, 8]))
    if torch.distributed.get_rank() == 0:
        time.sleep(float(os.environ.get("RANK_0_SLEEPS", 1)))
        model.save_pretrained(folder)
        Path(folder, "world_size").write_text(str(torch.distributed.get_world_size()))
    elif ending := os.environ.get("RANK_1_ENDS_WITH"):
        sys.exit(3) if ending == "exit" else {}["crash"]


main(sys.argv[-1])
