"""What a program changes while an engine runs it."""

import inspect
from unittest import mock

import deepspeed
import pytest
import tiny
import torch
from deepspeed.runtime.zero import stage3
from harness import same, transfers, weights
from torch import nn

import ds_peft_patch

pytestmark = pytest.mark.versions
OPTIMIZERS = {
    "momentum": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.1),
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0.1, eps=1e-3),
}


def train(job, optimizer, schedule, at_start=(0, 1, 2)):
    def choose(model, trained):
        for index, layer in enumerate(model):
            layer.requires_grad_(index in trained)

    plain, model = job.module_pair(lambda: nn.Sequential(*(nn.Linear(5, 5) for _ in range(3))))
    reference, inner = (OPTIMIZERS[optimizer](each.parameters()) for each in (plain, model))
    choose(model, at_start)
    job.before_training(plain)
    engine = deepspeed.initialize(model=model, optimizer=inner, config=job.config)[0]
    for step, trained in enumerate(schedule):
        for each in (plain, model):
            choose(each, trained)
        for rank in range(job.world):
            (plain(tiny.noise(2, 5, seed=9 * step + rank)).square().mean() / job.world).backward()
        reference.step()
        reference.zero_grad()
        engine.backward(engine(tiny.noise(2, 5, seed=9 * step + job.rank)).square().mean())
        engine.step()
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize(
    ("optimizer", "schedule"), [("momentum", [[0], [1, 2], [0, 2], [1]]), ("AdamW", [[0, 1, 2], [0, 2], [2], [2]])]
)
def test_layers_that_are_frozen_during_the_run_stay_as_they_are(job, optimizer, schedule):
    train(job.configure(threshold=10), optimizer, schedule)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("settings", [{"bf16": True}, {"fp16": True}, {"bf16": True, "offload": True}])
def test_frozen_layer_stays_as_it_is_where_the_shard_is_not_the_master(job, settings):
    def loss(model, step, rank):
        return model(tiny.noise(2, 5, seed=9 * step + rank).to(job.dtype)).float().square().mean()

    _, model = job.configure(**settings).module_pair(lambda: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))
    optimizer = OPTIMIZERS["momentum"](model.parameters())
    job.train(engine := deepspeed.initialize(model=model, optimizer=optimizer, config=job.config)[0], loss)
    before = [weights(layer) for layer in model]
    model[0].requires_grad_(False)
    job.train(engine, loss)
    same(weights(model[0]), before[0], 0)
    assert not weights(model[1])["weight"].equal(before[1]["weight"])


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("calls_base", [False, True])
def test_optimizer_with_a_step_of_its_own_is_followed_and_warned_of(job, calls_base):
    base = stage3.DeepSpeedZeroOptimizer_Stage3
    stock = inspect.unwrap(base.step)

    class Eager(base):
        def step(self, closure=None):
            return super().step() if calls_base else stock(self)

    plain, model = map(tiny.lora, job.pair())
    with (
        mock.patch.object(base, "__new__", lambda *_, **__: object.__new__(Eager)),
        pytest.warns(ds_peft_patch.PatchWarning, match="Eager has a step of its own"),
    ):
        engine = job.engine(model)
    with transfers() as moved:
        job.train(engine)
    assert not moved
    job.train_plain(plain)
    job.same_weights(model, plain)
    engine.backward(tiny.lm_loss(engine, 0, job.rank))
    if job.rank == 0:
        with pytest.raises(ds_peft_patch.RankMismatchError, match="in the optimizer step"):
            engine.step()
    torch.distributed.barrier()


@pytest.mark.zero3(world_size=2)
def test_unfreezing_that_deepspeed_cannot_follow_is_refused(job):
    with pytest.raises(ds_peft_patch.UnsupportedError, match=r"1\.weight was frozen at deepspeed\.initialize"):
        train(job, "momentum", [[0], [1]], at_start=[0])
    with pytest.raises(ds_peft_patch.UnsupportedError, match=r"1\.weight has been frozen for some steps"):
        train(job, "AdamW", [[0], [1]])


class Causal(nn.Linear):
    def forward(self, x, cache, nested):
        cache.append(super().forward(x + cache[-1]))
        nested[0][0] += 1
        return cache[-1]


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Causal(5, 5)

    def forward(self, frames):
        cache, calls = [first := frames[0]], [0]
        total = sum(self.layer(frame, cache, (calls,)).square().mean() for frame in frames)
        assert (len(cache), calls) == (4, [3])
        assert cache[0] is first
        return total


@pytest.mark.zero3(world_size=2)
def test_module_writes_into_a_list_that_it_is_given(job):
    def loss(model, step, rank):
        return model(tiny.noise(3, 5, seed=9 * step + rank))

    plain, model = job.module_pair(Clip)
    job.train_plain(plain, loss, 3)
    job.train(job.engine(model), loss, 3)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_bias_is_trained_beside_a_frozen_weight(job):
    def loss(model, step, rank):
        return model(tiny.noise(1, 2, 5, seed=9 * step + rank)).square().mean()

    with deepspeed.zero.Init(config_dict_or_path=job.config):  # From here on, F.linear is DeepSpeed's.
        pass
    plain, model = job.module_pair(lambda: nn.Linear(5, 5))
    for each in (plain, model):
        each.weight.requires_grad_(False)
    job.train_plain(plain, loss)
    job.train(job.engine(model), loss)
    job.same_weights(model, plain)
