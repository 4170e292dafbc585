"""Training with random delays, lone reads, saves from signal handlers and threads, and caught errors.

CHAOS_SEEDS=0-499 runs that range of seeds. `make chaos` does.
"""

import copy
import io
import os
import random
import signal
import threading
import time

import pytest
import tiny
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from harness import same
from safetensors.torch import load_file
from torch import nn

import ds_peft_patch

FIRST, LAST = map(int, os.environ.get("CHAOS_SEEDS", "0-5").split("-"))
STEPS = 5


def build():
    layers = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))
    return tiny.lora(layers, ["0", "2", "4"])


def loss(model, step, rank):
    return model(tiny.noise(2, 6, seed=9 * step + rank)).square().mean()


def fail(_):
    raise MemoryError


class Chaos:
    def __init__(self, job, seed):
        self.job, self.common, self.own = job, random.Random(seed), random.Random(f"{seed} {job.rank}")
        os.environ["DS_PEFT_PATCH_LOCKSTEP"] = self.common.choice("01")
        job.configure(self.common.choice([0, 20]), zero={"reduce_bucket_size": self.common.choice([10, 1000])})
        plain, self.model = job.module_pair(build)
        self.engine, self.history = job.engine(self.model), [copy.deepcopy(plain.state_dict())]
        for step in range(STEPS):
            job.train_plain(plain, lambda each, _, rank, step=step: loss(each, step, rank), steps=1)
            self.history.append(copy.deepcopy(plain.state_dict()))
        self.plain, self.saves, self.errors, self.threads = plain, [], [], []
        signal.signal(signal.SIGUSR2, self.handle)

    def dawdle(self, *_):
        time.sleep(self.own.choice([0, 0, 0, 0, 0.002, 0.02, 0.25 * (self.own.random() < 0.2)]))

    def snapshot(self, how):
        """A state dict, or the adapter's part of it."""
        if how == 0:
            return ds_peft_patch.full_state_dict(self.model)
        if how == 1:
            torch.save(self.model.state_dict(), file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()))
        folder = self.job.folder / f"{self.job.rank}-{threading.get_ident()}-{time.monotonic_ns()}"
        self.model.save_pretrained(folder)
        adapter = load_file(folder / "adapter_model.safetensors")
        return {key.replace(".weight", ".default.weight"): value for key, value in adapter.items()}

    def save(self, how):
        try:
            self.saves.append({key: value.clone() for key, value in self.snapshot(how).items()})
        except Exception as error:
            self.errors.append(error)

    def handle(self, *_):
        self.save(self.own.randrange(3))

    def start(self, target, *args):
        self.threads.append(threading.Timer(self.own.random() * 0.03, target, args))
        self.threads[-1].start()

    def act_alone(self, step):
        action, want = self.own.randrange(12), self.history[step]
        name, param = self.own.choice(list(self.model.named_parameters()))
        if action == 0:
            state = self.snapshot(self.own.randrange(3))
            same(state, {key: want[key] for key in state})
        elif action == 1:
            same(param.data.norm(), want[name].norm())
        elif action == 2:
            with GatheredParameters(param):
                same(param.data, want[name])
        elif action == 3:
            self.plain.load_state_dict(want)
            with torch.no_grad():
                same(loss(self.engine, 50, 0), loss(self.plain, 50, 0))
        elif action == 4:
            self.start(signal.pthread_kill, threading.main_thread().ident, signal.SIGUSR2)
        elif action == 5:
            self.start(self.save, self.own.randrange(3))

    def act_together(self):
        action = self.common.randrange(6)
        if action == 0:
            dist.barrier()
        elif action == 1:
            layer = self.model.base_model.model[3]
            with layer.register_forward_hook(lambda *args: args[2].register_hook(fail) and None):
                value = loss(self.engine, 60, self.job.rank)
            with pytest.raises(MemoryError):
                self.engine.backward(value)
        elif action == 2:
            if self.job.rank == self.common.randrange(self.job.world):
                with pytest.raises(ds_peft_patch.RankMismatchError):
                    next(self.model.parameters()).data.zero_()
            dist.barrier()

    def run(self):
        self.model.base_model.model[1].register_forward_hook(self.dawdle)
        self.engine.optimizer.optimizer.register_step_post_hook(self.dawdle)
        for step in range(STEPS):
            self.act_alone(step)
            self.dawdle()
            self.act_together()
            self.engine.backward(loss(self.engine, step, self.job.rank))
            self.dawdle()
            self.engine.step()
        for thread in self.threads:
            thread.join()
        dist.barrier()


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=pytest.mark.zero3(world_size=2 + s % 2, timeout=50)) for s in range(FIRST, LAST + 1)]
)
def test_chaos(job, seed):
    chaos = Chaos(job, seed)
    chaos.run()
    if chaos.errors:
        raise chaos.errors[0]
    for state in chaos.saves:
        assert any(
            all(state[key].cpu().allclose(step[key].cpu(), atol=2e-5) for key in state) for step in chaos.history
        )
    same(ds_peft_patch.full_state_dict(chaos.model), chaos.history[-1])
