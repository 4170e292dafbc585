import warnings

import battery
import deepspeed
import peft
import pytest
import tiny
import torch

from ds_peft_patch.versions import TESTED

NEWEST = peft.__version__.startswith("{}.{}.".format(*TESTED["peft"][1]))
UNMERGEABLE = """ADAPTION_PROMPT CARTRIDGE CPT LILY MULTITASK_PROMPT_TUNING POLY PREFIX_TUNING PROMPT_TUNING P_TUNING
    SHADOW"""
NOT_IN_PEFT = {name: ["merge", "unmerge", "unload"] for name in UNMERGEABLE.split()} | {"OSF": ["unmerge"]}


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("name", battery.CASES)
def test_life_cycle(job, name):
    if tiny.on_standin() and name in ("FROD", "SHIRA"):
        pytest.skip("the stand-in has no sparse tensors")
    results = battery.run(job, name)
    assert "refused" not in results.values()
    if NEWEST:
        assert [step for step, result in results.items() if result == "n/a"] == NOT_IN_PEFT.get(name, [])


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("name", ["LORA", "LORA, DoRA", "IA3", "VERA", "PROMPT_TUNING"])
def test_adapter_created_inside_init(job, name):
    cls, options, _ = battery.CASES[name]
    pair = []
    for base, partitioned in zip(job.pair(), (False, True), strict=True):
        torch.manual_seed(1)
        with deepspeed.zero.Init(config_dict_or_path=job.config, enabled=partitioned):
            pair.append(peft.get_peft_model(base, cls(**options)))
    plain, model = pair
    assert all(hasattr(param, "ds_id") for param in model.parameters()), "no longer partitioned"
    job.same_weights(model, plain)
    job.same(model(input_ids=tiny.ids()).logits, plain(input_ids=tiny.ids()).logits)


@pytest.mark.zero3(world_size=2)
def test_one_rank_evaluates_an_adapter_that_projects_itself(job):
    cls, options, _ = battery.CASES["OFT, constrained"]
    plain, model = (peft.get_peft_model(base, cls(**options)) for base in job.pair())
    job.train_plain(plain, steps=1)
    job.train(job.engine(model), steps=1)
    if job.rank == 0:
        with torch.no_grad(), warnings.catch_warnings(record=True) as warned:
            job.same(tiny.lm_loss(model, 0, 0), tiny.lm_loss(plain, 0, 0))
        if ours := [str(each.message) for each in warned if "ds_peft_patch" in str(each.message)]:
            pytest.fail(ours[0])
    torch.distributed.barrier()
