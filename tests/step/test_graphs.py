"""Graphs other than one forward and one backward through one engine."""

import os

import deepspeed
import pytest
import tiny
import torch
import torch.nn.functional as F
from harness import Held
from loops import SETTINGS, both, compare, loops, mlp, squares
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.versions
NOTHING_KEPT = {"stage3_max_reuse_distance": 0}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv1d(1, 1, 3, padding=1), nn.LayerNorm(5), nn.Linear(5, 5)

    def forward(self, x):
        return x + self.linear(self.norm(self.conv(x[:, None])[:, 0])).tanh()


class Layers(nn.Module):
    """Two blocks, between modules that DeepSpeed gathers for."""

    _no_split_modules = ("Layer",)

    def __init__(self):
        super().__init__()
        self.stem, self.layers, self.head = nn.Linear(5, 5), nn.ModuleList([Layer(), Layer()]), mlp(5, 4, 1)
        self.norm = nn.LayerNorm(5)

    def forward(self, x, reentrant=None):
        x = self.stem(x)
        for layer in [*self.layers, self.norm] * (1 if reentrant is None else 2):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return self.head(x)


@pytest.mark.parametrize("settings", SETTINGS)
def test_generator_and_discriminator(job, settings):
    job.configure(**settings)
    makers = loops(job, lambda: mlp(5, 6, 5))
    if "fp16" in settings:
        job.config["fp16"]["initial_scale_power"] = 3
    judges = loops(job)
    for maker, judge in zip(makers, judges, strict=True):
        for _ in range(3 * maker.window):
            for x in judge.batches(0):
                judge.send_back(
                    (F.softplus(judge.run(maker.run(x).detach())) + F.softplus(-judge.run(x))).float().mean()
                )
            judge.step()
            before = [None if not judge.is_plain or p.grad is None else p.grad.clone() for p in judge.params]
            maker.backward(lambda model, x, judge=judge: F.softplus(-judge.run(model(x))).float().mean())
            maker.step()
            if judge.window == 1:
                judge.see(judge.params[0].grad)
            judge.run.zero_grad()
            for param, grad in zip(judge.params, before, strict=True) if judge.is_plain else ():
                param.grad = grad
    compare(*makers)
    compare(*judges)


@pytest.mark.zero3(world_size=2)
def test_one_backward_trains_two_engines_of_which_a_rank_skips_one(job):
    firsts, seconds = loops(job, lambda: mlp(5, 6, 5)), loops(job)
    for first, second in zip(firsts, seconds, strict=True):
        for _ in range(3):
            for rank, x in enumerate(second.batches(0), 0 if second.is_plain else job.rank):
                second.send_back(squares(second.run, first.run(x) if rank else x))
            first.step()
            second.step()
    compare(*firsts)
    compare(*seconds)


def twice(loop):
    for x in loop.batches(0):
        output = loop.run(x).float()
        loop.send_back(output.square().mean(), retain_graph=True)
        loop.send_back(-output.mean())


def penalty(loop):
    for x in loop.batches(0):
        score = loop.run(x.requires_grad_()).float().mean()
        (grad,) = torch.autograd.grad(score, x, create_graph=True)
        loop.see(grad) if loop.job.world == 1 else None
        loop.send_back((loop.count % 2) * score + grad.float().square().sum() if loop.count else grad.float().norm())


def recomputed(loop):
    loop.backward(lambda model, x: model(x, reentrant=loop.count != 1).float().square().mean())


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("batch", [twice, penalty, recomputed])
def test_backward_comes_to_a_weight_again(job, settings, batch):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = str(job.world % 2)
    job.configure(**settings).config["zero_optimization"] |= NOTHING_KEPT if job.world > 1 else {}
    both(job, batch, build=Layers, optimizer=lambda params: torch.optim.SGD(params, lr=0.1))


@pytest.mark.zero3(world_size=2)
def test_second_backward_and_second_order_stay_within_the_budget(job):
    def wide():
        model = Layers()
        model.layers = nn.ModuleList(Layer() for _ in range(12))
        return model

    _, ours = loops(job.configure(zero=NOTHING_KEPT | {"stage3_prefetch_bucket_size": 0}), wide)
    with Held(ours.model) as held:
        for batch in (twice, penalty):
            batch(ours)
            ours.step()
    assert held.peak < sum(param.numel() for param in ours.params) / 2


@pytest.mark.zero3(world_size=2)
def test_leaf_module_whose_inputs_need_no_gradient(job):
    def build():
        model = nn.Sequential(Layer(), mlp(5, 3, 1))
        deepspeed.utils.set_z3_leaf_modules(model, [Layer])
        return model

    both(job.configure(zero=NOTHING_KEPT), lambda loop: loop.backward(), build=build)


@pytest.mark.zero3(world_size=2)
def test_backward_that_the_engine_takes_no_part_in(job):
    def batch(loop):
        loop.params[0].square().sum().backward()
        loop.see(torch.autograd.grad(loop.params[2].square().sum(), loop.params[2])[0])
        loop.backward()
        loop.params[1].sum().backward()

    both(job, batch)


@pytest.mark.zero3(world_size=3)
def test_ranks_run_different_numbers_of_forwards_of_a_llama(job):
    def loss(model, step, rank):
        losses = [tiny.lm_loss(model, step + 5 * chunk, rank) for chunk in range(1 + (rank + step) % 3)]
        return sum(losses[:2])

    plain, model = map(tiny.lora, job.configure(zero=NOTHING_KEPT).pair())
    job.train_plain(plain, loss, 3)
    job.train(job.engine(model), loss, 3)
    job.same_weights(model, plain)
