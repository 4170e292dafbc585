"""After an error that the program catches, the job goes on rightly or stops clearly."""

import os
import resource
from pathlib import Path

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from torch import nn

import ds_peft_patch

pytestmark = pytest.mark.versions


def fail(_):
    raise MemoryError


def failing_backward(job, engine):
    def plant(_, args):
        args[0].register_hook(fail)

    with engine.module.model.layers[1].register_forward_pre_hook(plant), pytest.raises(MemoryError):
        engine.backward(tiny.lm_loss(engine, 77, job.rank))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("lockstep", ["0", "1"])
@pytest.mark.parametrize("bucket", [1000, 10**6])
def test_no_gradient_of_a_failed_batch_reaches_the_next(job, lockstep, bucket):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = lockstep
    plain, model = job.configure(zero={"reduce_bucket_size": bucket}, gradient_accumulation_steps=2).pair()
    engine = job.engine(model)
    for _ in range(2):  # The second time, DeepSpeed is prefetching.
        failing_backward(job, engine)
        job.train(engine)
        job.train_plain(plain)
    job.same_weights(model, plain)
    engine.backward(tiny.lm_loss(engine, 78, job.rank))
    engine.step()
    failing_backward(job, engine)  # in the middle of an accumulation, whose first batch it has spoiled
    with pytest.raises(ds_peft_patch.UnsupportedError, match=r"Call engine\.zero_grad"):
        engine.backward(tiny.lm_loss(engine, 0, job.rank))
    engine.zero_grad()
    engine.backward(0 * tiny.lm_loss(engine, 0, job.rank))
    engine.step()
    job.same_weights(model, plain)


@pytest.mark.cpu("limits host memory")
@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("starved", [(0, 1), (1,)])
def test_training_goes_on_after_a_failed_allocation(job, starved):
    plain, model, engine = job.trained()
    with deepspeed.zero.Init(config_dict_or_path=job.config, dtype=torch.float32):
        big = nn.Embedding(80_000, 1000, _weight=torch.empty(80_000, 1000))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if job.rank in starved:
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (50 << 20), limits[1]))
    with pytest.raises(RuntimeError, match="allocate memory"), ds_peft_patch.gathered(big):
        pass
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    job.train(engine)
    job.train_plain(plain)
    job.same_weights(model, plain)


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mlp = nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))

    def forward(self, x, tiles):
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

        x, params = self.stem(x), list(self.mlp.parameters())
        return (
            (TiledMLP.apply(nn.Module.__call__, self.mlp, x, tiles, params) if tiles else self.mlp(x)).square().mean()
        )


@pytest.mark.skipif(tiny.OLD_STACK, reason="DeepSpeed 0.16.4 has no TiledMLP")
@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("threshold", [0, 1000])
def test_tiled_mlp_with_other_numbers_of_tiles_on_each_rank(job, threshold):
    plain, model = job.configure(threshold, zero={"reduce_bucket_size": 50}).module_pair(Tiled)
    job.train_plain(plain, lambda each, step, rank: each(tiny.noise(1, 12, 6, seed=5 * step + rank), 0))
    job.train(job.engine(model), lambda each, step, rank: each(tiny.noise(1, 12, 6, seed=5 * step + rank), 1 + rank))
    job.same_weights(model, plain)
