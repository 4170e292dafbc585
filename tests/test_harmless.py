"""Random training scripts. Wherever stock DeepSpeed finishes one with the unpartitioned result, the plugin does too.

CHAOS_SEEDS=0-499 runs that range of seeds. `make chaos` does.
"""

import ctypes
import os
import random
import resource
import sys

import deepspeed
import psutil
import pytest
import tiny
import torch
from harness import Job, same, whole
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_peft_patch
import ds_peft_patch_launcher as launcher
from pytest_ds_peft_patch.plugin import default_config

pytest.importorskip("datasets")
from habits import HABITS

FIRST, LAST = map(int, os.environ.get("CHAOS_SEEDS", "0-7").split("-"))
WIDTH, DEPTH, STEPS = 40, 4, 3
BALLAST = 32 << 20  # bytes of frozen weights that never run. They show in the peak if anything gathers the model.
M_MMAP_THRESHOLD = -3


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x * scale * scale.gain

    @staticmethod
    def backward(ctx, grad):
        (scale,) = ctx.saved_tensors
        return grad * scale * scale.gain, None


class Layer(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.inside, self.act = inside, nn.Tanh()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        self.scale.gain = 0.5

    def forward(self, x):
        hidden = self.act(self.up(x))
        if self.inside == "torch.func":
            hidden = hidden + torch.func.grad(lambda h: h.sin().sum())(hidden)
        if self.inside == "vmap":
            hidden = torch.vmap(lambda row: row * row.mean().cos())(hidden)
        scaled = Scaled.apply(hidden, self.scale) if self.inside == "custom function" else hidden * self.scale.clone()
        return x + self.down(scaled)


class Net(nn.Module):
    _no_split_modules = ("Layer",)

    def __init__(self, inside):
        super().__init__()
        self.inside, self.first, self.head = inside, nn.Linear(8, WIDTH), nn.Linear(WIDTH, 4)
        self.layers = nn.ModuleList(Layer(inside) for _ in range(DEPTH))

    def forward(self, x):
        x = self.first(x).requires_grad_(torch.is_grad_enabled())
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if self.inside == "checkpoint" else layer(x)
        return self.head(x).square().mean()


class Ballast(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(BALLAST // 64), requires_grad=False)


class Script:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.world, self.adapter, self.window = draw.choice([2, 2, 3]), draw.random() < 0.6, draw.choice([1, 1, 2])
        self.inside = draw.choice(["", "", "torch.func", "vmap", "custom function", "checkpoint"])
        self.threshold, self.lockstep = draw.choice([0, 100, 10**5]), draw.choice("01")
        self.place, self.plan = draw.randrange(DEPTH), []
        for name in draw.sample(sorted(HABITS), 5):
            rank = draw.randrange(self.world) if HABITS[name].alone and draw.random() < 0.7 else None
            self.plan.append((name, draw.randrange(STEPS * self.window), draw.choice(HABITS[name].places), rank))

    def batch(self, step, rank):
        return tiny.noise(2, 8, seed=9 * step + rank)

    def side_channels(self):
        channels = [] if self.is_stock else sys.modules["ds_peft_patch.core"].Core.current.peers.channels.values()
        return [channel.transport.links.listener.getsockname() for channel in channels]

    def build(self):
        torch.manual_seed(0)
        net = Net(self.inside)
        self.layer = net.layers[self.place]
        return net

    def adapt(self, net):
        self.model = tiny.lora(net, ["up"]) if self.adapter else net
        return self.model

    def act(self, step, place):
        for name, *moment, rank in self.plan:
            if moment == [step, place] and rank in (None, self.rank) and (self.engine or HABITS[name].changes):
                HABITS[name].run(self)

    def run(self, folder, is_stock):
        """Returns the bytes by which the process has grown at most."""
        ds_peft_patch.disable() if is_stock else os.environ.update(DS_PEFT_PATCH_LOCKSTEP=self.lockstep)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # So a tensor that is freed leaves the process.
        budget = dict.fromkeys(["stage3_max_live_parameters", "stage3_max_reuse_distance"], 6 * WIDTH**2)
        budget |= {"stage3_prefetch_bucket_size": WIDTH**2, "reduce_bucket_size": WIDTH**2}
        job = Job(default_config(), folder).configure(self.threshold, zero=budget)
        job.config["gradient_accumulation_steps"] = self.window
        self.rank, self.config, self.folder, self.is_stock, self.at_end = job.rank, job.config, folder, is_stock, []
        before = psutil.Process().memory_info().rss
        with deepspeed.zero.Init(config_dict_or_path=job.config):
            net = self.build()
            net.ballast = nn.ModuleList(Ballast() for _ in range(16))
        self.engine = job.engine(self.adapt(net), lr=0.01)
        for step in range(STEPS * self.window):
            loss = self.engine(self.batch(step, job.rank))
            self.act(step, "after forward")
            self.engine.backward(loss)
            self.act(step, "after backward")
            self.engine.step()
            self.act(step, "after step")
        for action in self.at_end:
            action()
        peak, got = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, self.outcome()
        if job.rank == 0:
            same(got, self.unpartitioned(), 1e-6)
        return peak

    def unpartitioned(self):
        with ds_peft_patch.unpartitioned():
            self.engine, model = None, self.adapt(self.build())
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.01)
        for step in range(STEPS * self.window):
            for rank in range(self.world):
                (model(self.batch(step, rank)) / self.world / self.window).backward()
            if (step + 1) % self.window == 0:
                optimizer.step()
                optimizer.zero_grad()
            self.act(step, "after step")
        return self.outcome()

    def outcome(self):
        return {name: whole(param) for name, param in self.model.named_parameters() if "ballast" not in name}


@pytest.mark.cpu("forks its own ranks, and reads the host's memory")
@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_what_runs_on_stock_runs_with_the_plugin(seed, tmp_path):
    script = Script(seed)
    stock = launcher.run_forked(lambda: script.run(tmp_path / "stock", True), script.world, timeout=15, grace=0)
    if not stock.ok:
        pytest.skip(f"stock: {stock.failures[0].error or 'hangs'} {stock.failures[0].message[:60]!r} {script.plan}")
    ours = launcher.run_forked(lambda: script.run(tmp_path / "ours", False), script.world, timeout=50)
    assert ours.ok, f"{vars(script)}\n{ours.report()}"
    for mine, theirs in zip(ours.ranks, stock.ranks, strict=True):
        assert mine.value - theirs.value < BALLAST / 2, vars(script)
