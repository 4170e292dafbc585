import importlib
import math
from pathlib import Path

import pytest
import tiny
import tokenizers
import torch
import torch.distributed as dist
import transformers as tf
from harness import saved

from ds_peft_patch import cli
from examples import easyanimate_lora, mixed_media, trainer_lora

pytestmark = pytest.mark.zero3(world_size=2, timeout=240)


@pytest.fixture
def llama(zero3_tmp_path):
    folder = zero3_tmp_path / "llama"
    if not folder.exists():
        words = ["<pad>", "<s>", "</s>", "every", "rank", "holds", "a", "part", "of", "each", "weight"]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        special = {"pad_token": "<pad>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
        tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
        tiny.llama().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def dpo():
    pytest.importorskip("trl")
    return importlib.import_module("examples.dpo")


def sound(*arguments):
    dist.barrier()
    return cli.main(["check", *map(str, arguments)]) == 0


def test_trainer_lora(job, llama, cpu_adam):
    for steps in (2, 4):
        trainer_lora.main(llama, str(job.folder / "out"), steps)
    assert sound(job.folder / "out/adapter")
    assert sound(job.folder / "out/merged", "--base", llama)
    assert {path.name for path in (job.folder / "out").glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-4"}
    assert {tensor.dtype for tensor in saved(job.folder / "out/merged").values()} == {torch.bfloat16}


def test_dpo(job, llama, dpo):
    losses = [entry["loss"] for entry in dpo.main(llama, str(job.folder), 3).state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3)  # Policy and reference start out equal.
    assert losses[-1] < losses[0]
    assert sound(job.folder / "adapter")


@pytest.mark.gpu
def test_easyanimate_lora(job):
    paths = job.save(tiny.easyanimate(), "transformer"), job.save(tiny.qwen2_vl(), "encoder")
    easyanimate_lora.main(*map(str, paths), str(job.folder), 2)
    assert sound(job.folder / "adapter", "--base", paths[0])


def test_mixed_media(job):
    mixed_media.main(str(job.save(tiny.video_llava())), str(job.folder), 6)
    assert sound(Path(job.folder, "adapter"))
