"""Whichever patch is skipped or fails, the others work and nothing waits."""

import contextlib
import os
import warnings

import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved
from peft import get_peft_model_state_dict

import ds_peft_patch
from ds_peft_patch.patches import CORE
from ds_peft_patch.patching import patcher

NAMES = list(ds_peft_patch.status())
# The table in docs/patches.md.
NEEDED_BY = {
    "engine_tracking": "engineless_forward gradients block_fetch dtype_cast true_weights trainer_evaluate checkpoints",
    "gradients": "lockstep",
    "engineless_forward": "generate four_bit_load",
    "true_weights": "load_state_dict safetensors_save num_parameters easyanimate",
    "load_state_dict": "diffusers_load",
}


def with_dependants(name):
    return {name}.union(*map(with_dependants, NEEDED_BY.get(name, "").split()))


@contextlib.contextmanager
def failing():
    raise AttributeError("renamed")
    yield


def work(job, off):
    """What is left must give the unpartitioned result. Rank 0 reads and saves alone."""
    plain, model, _ = job.trained()
    job.same_weights(model, plain)
    if job.rank == 0:
        norm = model.lm_head.weight.data.norm()
        model.save_pretrained(job.folder / "adapter")
        if "true_weights" not in off:
            same(norm, plain.lm_head.weight.norm())
        if not {"true_weights", "peft_state_dict"} <= off:
            same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))
    dist.barrier()
    if "peft_merge" not in off:
        model, plain = model.merge_and_unload(), plain.merge_and_unload()
        job.same_weights(model, plain)
        if job.rank == 0 and "model_save" not in off:
            model.save_pretrained(job.folder / "merged")
            same(saved(job.folder / "merged"), plain.state_dict())
        dist.barrier()
    if not {"engineless_forward", "true_weights"} <= off:
        plain, frozen = job.pair()
        with torch.no_grad():
            same(frozen(tiny.ids()).logits, plain(tiny.ids()).logits)


@pytest.mark.cpu("the patches do not differ by device")
@pytest.mark.zero3(world_size=2, timeout=40)
@pytest.mark.parametrize("way", ["skipped", "failed"])
@pytest.mark.parametrize("name", NAMES)
def test_the_others_work(job, name, way):
    if tiny.OLD_STACK and way == "failed" and patcher.patches[name].part_of:
        pytest.skip("DeepSpeed 0.16 by itself gathers wrongly on gloo")
    patch, off = patcher.patches[name], with_dependants(name)
    ds_peft_patch.disable()
    if way == "skipped":
        os.environ["DS_PEFT_PATCH_SKIP"] = name
    else:  # The check beforehand finds nothing, so what is in force by then must come off again.
        patch.installs(next(iter(patch.sources), "deepspeed"))(failing)
        off = set(NAMES) - {"single_rank", "trainer_checkpoints"} if patch.part_of else off
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ds_peft_patch.enable()
        work(job, off)
    states = {each: status.state for each, status in ds_peft_patch.status().items()}
    assert states == {each: way if each in off else "applied" for each in NAMES}
    assert [each.category for each in warned].count(ds_peft_patch.PatchWarning) == (way == "failed" or len(off) > 1)
    assert CORE.on == (way == "skipped" or not patch.part_of)
