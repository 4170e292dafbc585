"""Checkpoints that stock DeepSpeed has written in another stack's venv, where that has been built."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from harness import same
from resuming import masters, moments, on_ranks, start

ROOT = Path(__file__).parents[2]
OTHERS = [built.parent for built in sorted(ROOT.glob(".venv-*/.test")) if built.parent != Path(sys.prefix)]
SETTINGS = {"fp32": {}, "bf16": {"bf16": True}, "fp16": {"fp16": True}}


def engine_of(job, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)).to(tiny.device(), job.dtype)
    model[0].weight.requires_grad_(False)
    return start(job, job.partition(model))


def state(engine):
    return masters(engine.module), moments(engine.module), engine.global_steps, float(engine.optimizer.loss_scale)


def save(job):
    engine = engine_of(job, 0)
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 5, dtype=job.dtype)).square().mean())
        engine.step()
    engine.save_checkpoint(job.folder)
    torch.save(state(engine), job.folder / f"want.{job.rank}")


def load(job):
    (engine := engine_of(job, 1)).load_checkpoint(job.folder)
    same(state(engine), torch.load(job.folder / "want.0"), 0)


@pytest.mark.versions
@pytest.mark.parametrize("venv", OTHERS, ids=lambda venv: venv.name)
def test_checkpoint_of_another_release(tmp_path, venv):
    variables = os.environ | {"DS_PEFT_PATCH": "0", "PYTHONPATH": str(ROOT / "tests")}
    command = f"import ds_peft_patch_launcher as l, runpy; l.prepare(); runpy.run_path({__file__!r}, None, '__main__')"
    subprocess.run([venv / "bin/python", "-c", command], env=variables, cwd=tmp_path, check=True, timeout=300)
    for name, settings in SETTINGS.items():
        for ranks in (2, 3):
            on_ranks(ranks, tmp_path / name, load, **settings)


if __name__ == "__main__":
    for name, settings in SETTINGS.items():
        on_ranks(2, Path(name), save, **settings)
