"""Jobs that follow one another on different numbers of ranks, and what they have in the optimizer."""

import deepspeed
import tiny
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from harness import Job

import ds_peft_patch_launcher as launcher
from pytest_ds_peft_patch.plugin import default_config

MOMENTS = ("exp_avg", "exp_avg_sq")


def on_ranks(ranks, folder, work, **settings):
    """Each rank's result of `work(job)`."""
    outcome = launcher.run_forked(lambda: work(Job(default_config(), folder).configure(**settings)), ranks, 120)
    assert outcome.ok, outcome.report()
    return [rank.value for rank in outcome.ranks]


def same_batch(model, step, rank=0):
    """All ranks have the same example, so that a run's result does not depend on their number."""
    return tiny.lm_loss(model, step, 0)


def adam(params):
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-3, weight_decay=0.1)


def start(job, model, optimizer=adam, **options):
    made = optimizer and optimizer([param for param in model.parameters() if param.requires_grad])
    return deepspeed.initialize(model=model, optimizer=made, config=job.config, **options)[0]


def train(engine, steps):
    for step in steps:
        engine.backward(same_batch(engine, step))
        engine.step()


def masters(model):
    """By DeepSpeed's own accessors."""
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    whole = {name: safe_get_full_fp32_param(p) if hasattr(p, "ds_id") else p for name, p in trained.items()}
    return {name: value.detach().to("cpu", torch.float32, copy=True) for name, value in whole.items()}


def moments(model, optimizer=None):
    def one(param, key):
        return safe_get_full_optimizer_state(param, key) if hasattr(param, "ds_id") else optimizer.state[param][key]

    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return {f"{name} {key}": one(param, key).to("cpu", copy=True) for name, param in trained for key in MOMENTS}


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
