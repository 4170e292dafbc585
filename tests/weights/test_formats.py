"""Shards that are not simply a slice in this rank's memory: the result is right, or the error is clear."""

import os

import peft
import pytest
import tiny
import torch.distributed as dist
from deepspeed.ops.op_builder import AsyncIOBuilder
from harness import same, saved

import ds_peft_patch


def life_cycle(job):
    plain, model = (tiny.lora(model) for model in job.module_pair(tiny.llama))
    job.train_plain(plain)
    with pytest.warns(ds_peft_patch.PatchWarning, match="lockstep is off"):
        job.train(engine := job.engine(model))
    model.save_pretrained(job.folder / "adapter")
    same(saved(job.folder / "adapter"), peft.get_peft_model_state_dict(plain))
    for each in (plain, model):
        each.merge_adapter()
        each.base_model.model.lm_head.weight.data.mul_(2)
    same(tiny.lm_loss(engine, 0, job.rank), tiny.lm_loss(plain, 0, job.rank))
    same(ds_peft_patch.full_state_dict(model), plain.state_dict())
    return plain, model


@pytest.mark.zero3(world_size=4)
def test_second_copy_of_hpz(job, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", "1")
    plain, model = life_cycle(job.configure(zero={"zero_hpz_partition_size": 2}))
    if job.rank == 3:
        same(ds_peft_patch.full_state_dict(model), plain.state_dict())
    dist.barrier()


@pytest.fixture(scope="session")
def async_io():
    if not os.environ.get("NVME"):
        pytest.skip("compiles for minutes; `make test-nvme` runs it")
    AsyncIOBuilder().load(verbose=False)


@pytest.mark.zero3(world_size=2)
def test_shards_on_nvme(job, async_io, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", "1")
    nvme = {
        "device": "nvme",
        "nvme_path": str(job.folder),
        "buffer_size": 2**19,
        "buffer_count": 9,
        "max_in_cpu": 10**9,
    }
    job.configure(zero={"offload_param": nvme})
    monkeypatch.setitem(tiny.TEXT, "vocab_size", 17_000)  # Only shards of 1 MB or more go to the disk.
    _, model = life_cycle(job)
    assert model.base_model.model.lm_head.weight.ds_tensor.final_location == "nvme"
    if job.rank == 1:
        with pytest.raises(ds_peft_patch.UnsupportedError, match="offloaded to NVMe"):
            ds_peft_patch.full_state_dict(model)
    dist.barrier()
