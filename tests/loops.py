"""One training loop for an engine and for plain torch, so that a test writes its script once."""

import copy
import functools
import itertools

import deepspeed
import pytest
import tiny
import torch
from harness import weights
from torch import nn

SGD = functools.partial(torch.optim.SGD, lr=0.3, momentum=0.5, dampening=0.2, weight_decay=0.05)
ADAMW = functools.partial(torch.optim.AdamW, lr=0.05, weight_decay=0.1, eps=1e-2)
# Each setting meets each other one, on one to three ranks.
SETTINGS = [
    pytest.param(settings, marks=pytest.mark.zero3(ranks), id=f"{ranks} {' '.join(settings)}")
    for ranks, settings in [
        (1, {"gradient_accumulation_steps": 2}),
        (2, {"fp16": True, "threshold": 10, "zero": {"reduce_bucket_size": 40}}),
        (3, {"bf16": True, "offload": True, "gradient_accumulation_steps": 2}),
        (3, {"gradient_clipping": 0.2, "zero": {"stage3_max_reuse_distance": 0}}),
        (2, {"fp16": True, "offload": True, "gradient_clipping": 0.2, "gradient_accumulation_steps": 2}),
    ]
]


def mlp(*widths):
    """Its last bias has fewer values than there are ranks."""
    widths = widths or (5, 7, 7, 1)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def squares(model, x):
    return (model(x).float() - 1).square().mean()


class Loop:
    """`batches` yields the inputs for one backward: this rank's for an engine, and every rank's for plain torch."""

    def __init__(self, job, model, optimizer, is_plain):
        self.job, self.model, self.optimizer, self.is_plain = job, model, optimizer, is_plain
        self.window, self.count, self.seen = job.config.get("gradient_accumulation_steps", 1), 0, []
        self.start = {name: value.float() for name, value in weights(model).items()}
        config = copy.deepcopy(job.config)
        self.run = model if is_plain else deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self.params = list(model.parameters())

    @property
    def at_boundary(self):
        return (self.count + 1) % self.window == 0

    def batches(self, seed, width=5):
        for rank in range(self.job.world) if self.is_plain else [self.job.rank]:
            x = tiny.noise(4, width, seed=7 * (self.count + 100 * seed) + rank).to(self.job.dtype)
            yield x.float() if self.is_plain else x

    def send_back(self, loss, **options):
        if self.is_plain:
            (loss / self.job.world / self.window).backward(**options)
        else:
            self.run.backward(loss, **options)

    def backward(self, loss=squares, seed=0):
        for x in self.batches(seed):
            self.send_back(loss(self.run, x))

    def step(self):
        if not self.is_plain:
            self.run.step()
        elif self.at_boundary:
            nn.utils.clip_grad_norm_(self.params, self.job.config["gradient_clipping"] or torch.inf)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.count += 1

    def see(self, value):
        """Note a result that must be the same in both loops."""
        self.seen.append(value.detach().float().cpu().clone() if isinstance(value, torch.Tensor) else value)


def loops(job, build=mlp, optimizer=SGD):
    """(plain, in fp32; partitioned)."""
    torch.manual_seed(0)
    model = build().to(tiny.device(), job.dtype)
    plain = copy.deepcopy(model).float()
    return [Loop(job, each, optimizer(each.parameters()), each is plain) for each in (plain, model)]


def compare(plain, ours):
    share = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.06}[ours.job.dtype]
    for got, want in zip(ours.seen, plain.seen, strict=True):
        if isinstance(want, torch.Tensor):
            assert got.shape == want.shape
            assert (got - want).norm() <= 2 * share * want.norm() + (share > 1e-3) * share / 10, (got, want)
        else:
            assert got == want
    got, want = weights(ours.model), weights(plain.model)
    error = torch.cat([(got[name].float() - want[name]).flatten() for name in want]).norm()
    change = torch.cat([(plain.start[name] - want[name]).flatten() for name in want]).norm()
    rounding = torch.cat([(value - value.to(ours.job.dtype)).flatten() for value in want.values()]).norm()
    assert error < share * change + rounding, f"off by {error:.3g}, and changed by {change:.3g}"


def both(job, batch, steps=3, **options):
    """Run `batch(loop)` and a step, for so many optimizer steps in each loop, and compare."""
    pair = loops(job, **options)
    for loop in pair:
        for _ in range(steps * loop.window):
            batch(loop)
            loop.step()
    compare(*pair)
    return pair[1]
