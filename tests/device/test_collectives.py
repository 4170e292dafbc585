"""NCCL's ways: a collective is only queued, a blocking one has no handle, and some kinds take memory of their own."""

import os
import threading

import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, weights
from torch import nn

import ds_peft_patch
from ds_peft_patch.weights import transfer

pytestmark = pytest.mark.gpu
GROUPS = {"world": lambda: None, "another": dist.new_group}


def connected(group):
    """The host does wait for a group's first collective."""
    dist.barrier(group := GROUPS[group]())
    return group


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("longer", [0, 1])
@pytest.mark.parametrize("work", ["forward", "generate"])
def test_uneven_validation_on_two_datasets(job, group, longer, work):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = "0"
    plain, model, _ = job.trained()
    group, batches = connected(group), [tiny.ids(step, job.rank) for step in range(2 if job.rank == longer else 1)]

    def run(model, ids):
        return model(ids).logits if work == "forward" else model.generate(ids, max_new_tokens=2, do_sample=False)

    results, total = [], tiny.noise(1)
    with torch.no_grad():
        for _ in range(2):
            results += [run(model, ids) for ids in batches]
            dist.all_reduce(total, group=group)
        same(results, [run(plain, ids) for ids in batches] * 2)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("work", ["forward", "write"])
def test_rank_that_has_run_past_a_collective_is_not_in_step(job, group, work):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = "0"
    plain, model, engine = job.trained()
    group, total, ids = connected(group), tiny.noise(1), tiny.ids()
    if job.rank == 1:  # Its epoch is a batch shorter.
        dist.all_reduce(total, group=group)
    with pytest.raises(ds_peft_patch.RankMismatchError):
        engine(ids) if work == "forward" else model.lm_head.weight.mul_(2)
    if job.rank == 0:
        dist.all_reduce(total, group=group)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_thread_that_is_ahead_on_a_group_of_its_own_stops_no_step(job):
    plain, model, engine = job.trained()
    thread = threading.Thread(target=dist.barrier, args=[dist.new_group(backend="gloo")])
    if job.rank == 0:
        thread.start()
    job.train(engine)
    if job.rank == 1:
        thread.start()
    thread.join()
    job.train_plain(plain)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("async_op", [False, True])
def test_weights_are_passed_to_collectives(job, async_op):
    plain, model = job.module_pair(lambda: nn.Linear(5, 3))
    for each in (plain, model):
        works = [dist.broadcast(each.weight.data, 0, async_op=async_op)]
        works += [dist.all_reduce(each.bias.data, async_op=async_op)]
        for work in works if async_op else ():
            work.wait()
    same(weights(model), weights(plain), 0)


@pytest.mark.zero3(world_size=3)
def test_lookups_and_lone_reads_use_only_all_gathers(job, standin):
    plain, model = job.module_pair(lambda: nn.Embedding(1000, 8).requires_grad_(False))
    with standin.measure() as usage:
        same(model(tiny.ids(0, job.rank)), plain(tiny.ids(0, job.rank)), 0)
        if job.rank == 1:
            same(model.weight.clone(), plain.weight, 0)
        transfer.channel_of(model.weight._zero_patch).write("waiting", "wait")
    assert usage.collectives == {"_allgather_base": 2}
