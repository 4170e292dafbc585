"""A late rank is waited for, a wait is explained, and shards are there for as long as a rank may want them."""

import gc
import logging
import time
import warnings

import pytest
import tiny
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from harness import await_file, gathered_names, same
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import ds_peft_patch
from ds_peft_patch.ranks import channel, watchdog


def generate(model):
    return model.generate(tiny.ids(), max_new_tokens=2, do_sample=False)


def by_hand(model):
    with GatheredParameters(model.lm_head.weight):
        return model.lm_head.weight.clone()


@pytest.mark.zero3(world_size=2)
def test_late_rank_is_waited_for(job):
    plain, model = job.pair()
    job.engine(model)
    reads = [(60, lambda each: each.lm_head.weight.data * 1), (0.1, lambda each: each(tiny.ids()).logits)]
    for channel.PATIENCE, read in [*reads, (0.1, generate), (0.1, by_hand)]:
        time.sleep(job.rank)
        with torch.no_grad():
            for tensor in (model.lm_head.weight.ds_tensor, plain.lm_head.weight):
                tensor.neg_()  # The plugin cannot see this write.
            same(read(model), read(plain))


@pytest.mark.zero3(world_size=2)
def test_rank_that_only_polls_is_served_in_the_end_with_a_warning(job):
    plain, model = job.pair()
    channel.PATIENCE = 0.5
    if job.rank == 0:
        with pytest.warns(ds_peft_patch.PatchWarning, match="stopped waiting for rank 1") as warned:
            for _ in range(2):
                same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
        assert [warning.category for warning in warned].count(ds_peft_patch.PatchWarning) == 1
        (job.folder / "done").touch()
    await_file(job.folder / "done")


@pytest.mark.zero3(world_size=2)
def test_rank_in_the_check_of_torchs_debug_mode_is_not_waited_for(job):
    plain, model = job.module_pair(lambda: nn.Linear(3, 3))
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # as TORCH_DISTRIBUTED_DEBUG does for every group
    group, channel.PATIENCE = dist.new_group(backend="gloo"), 5
    dist.barrier(group)
    if job.rank == 0:
        with warnings.catch_warnings(record=True) as warned:
            same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
        assert not [str(warning.message) for warning in warned]
    dist.barrier(group)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("where", ["round", "collective"])
def test_long_wait_is_explained_once(job, where):
    _, model = job.module_pair(lambda: nn.Linear(3, 3))
    log = job.folder / "log"
    logging.getLogger("ds_peft_patch").addHandler(logging.FileHandler(log))
    dist.barrier()
    watchdog.REPORT_AFTER = 1.5
    while job.rank == 2 and "for rank 2" not in log.read_text():
        time.sleep(0.1)
    time.sleep(2 * (job.rank == 2))
    model.bias.data.zero_() if where == "round" else dist.barrier()
    doing = "changing a partitioned weight with zero_" if where == "round" else "in dist.barrier"
    lines = log.read_text().splitlines()
    assert lines[0] == "ds_peft_patch: ranks 0, 1 waited 1.5 s for rank 2 so far."
    assert lines[1].startswith(f"  ranks 0, 1 are {doing} (test_waiting.py:")
    assert lines[2].startswith("  rank 2 is elsewhere (test_waiting.py:")
    assert len(lines) == 3


@pytest.mark.zero3(world_size=2)
def test_shard_lives_until_every_rank_has_dropped_the_model(job):
    plain, model = job.module_pair(lambda: nn.Linear(3, 3))
    shard = StorageWeakRef(model.weight.ds_tensor.untyped_storage())
    if job.rank == 1:
        model = None
        gc.collect()
    dist.barrier()
    if job.rank == 0:
        same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
        model = None
        gc.collect()
    dist.barrier()
    while not shard.expired():  # The test's time limit bounds it.
        time.sleep(0.02)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("modifier_rank", [None, 0])
def test_hand_written_gather_on_one_rank_between_steps(job, modifier_rank):
    plain, model, engine = job.configure(threshold=100).trained()
    before = gathered_names(model)
    if job.rank == 0:
        for param, want in zip(model.parameters(), plain.parameters(), strict=True):
            with GatheredParameters([param], modifier_rank=modifier_rank):
                same(param.data, want.data)
    assert gathered_names(model) == before
    job.train_plain(plain)
    job.train(engine)
    job.same_weights(model, plain)
