"""What a program changes while an engine runs it."""

import inspect
from unittest import mock

import deepspeed
import pytest
import tiny
import torch
from deepspeed.runtime.zero import stage3
from harness import transfers
from torch import nn

import ds_peft_patch

pytestmark = pytest.mark.versions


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
    with pytest.warns(ds_peft_patch.PatchWarning, match=r"p\.grad is None.*because Eager has a step of its own"):
        assert all(param.grad is None for param in model.parameters())
    if job.rank == 0:
        with pytest.raises(ds_peft_patch.RankMismatchError, match="in the optimizer step"):
            engine.step()
    torch.distributed.barrier()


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
