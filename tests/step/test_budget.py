"""What fits into `stage3_max_live_parameters` is kept from step to step, and is never out of date."""

import contextlib
import copy
import logging
import os
import pickle
import re
import time

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import Held, gathered_names, same, transfers
from loops import mlp
from step.test_blocks import BLOCK, LAYERS, OUTSIDE, budget

import ds_peft_patch

pytestmark = pytest.mark.versions
TOTAL = LAYERS * BLOCK + OUTSIDE


def ids(model, trained):
    return sorted(param.ds_id for param in model.parameters() if param.requires_grad == trained)


def elements(moved, model):
    sizes = {param.ds_id: param.ds_numel for param in model.parameters()}
    return sum(sizes.get(key, 0) for key in moved)


def moved_by(act):
    with transfers() as moved:
        act()
    return sorted(moved)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("threshold", [0, 200])
def test_only_the_adapter_moves_when_the_model_fits(job, threshold):
    plain, model, engine = job.configure(threshold).trained()
    moved = moved_by(lambda: job.train(engine, steps=1))
    assert moved == ids(model, True)
    job.train_plain(plain, steps=1)
    options = {"input_ids": tiny.ids(rank=job.rank), "min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    with transfers() as moved:
        same(model.generate(**options), plain.generate(**options), 0)
        same(ds_peft_patch.full_state_dict(model), plain.state_dict())
    assert not moved
    assert threshold or not gathered_names(model)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("named", [True, False])
def test_only_what_does_not_fit_moves(job, named):
    limit, loss = 5 * BLOCK, tiny.lm_loss
    job.configure(zero=budget(limit) | {"stage3_prefetch_bucket_size": 0})
    if named:
        plain, model = map(tiny.lora, job.pair(num_hidden_layers=LAYERS))
    else:
        with deepspeed.zero.Init(config_dict_or_path=job.config):  # From here on, F.linear saves no view of a weight.
            pass
        plain, model = job.module_pair(lambda: mlp(*[60] * 20, 1))
        loss = lambda each, step, rank: each(tiny.noise(2, 60, seed=5 * step + rank)).mean()  # noqa: E731
    job.train_plain(plain, loss, 4)
    with Held(model) as held:
        job.train(engine := job.engine(model), loss, 4)
        loss(engine, 0, 0)
    job.same_weights(model, plain)
    kept = sum(param.ds_numel for param in model.parameters() if param._zero_patch.kept)
    assert limit / 2 < kept < held.peak <= limit
    if named:
        assert elements(moved_by(lambda: job.train(engine, steps=1)), model) < 2 * (LAYERS - 2) * 1.1 * BLOCK


@pytest.mark.zero3(world_size=2)
def test_memory_is_given_back(job):
    plain, model = map(tiny.lora, job.pair())
    engine, accelerator = job.engine(model), deepspeed.get_accelerator()
    ways = [engine.empty_partition_cache, accelerator.empty_cache, torch.cuda.empty_cache]
    if not tiny.older(deepspeed, "0.19"):  # Before that, offload_states wants FusedAdam.
        ways.append(lambda: engine.offload_states(include=[], pin_memory=False))
    with Held(model) as held:
        for give_back in [*ways, engine.destroy]:
            job.train(engine, steps=1)
            job.train_plain(plain, steps=1)
            assert held.now() > 2 * BLOCK
            give_back()
            while held.now():  # gloo's worker lets go of its last buffer in its own time.
                time.sleep(0.01)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_ranks_agree_after_one_has_emptied_its_cache_or_run_alone(job, lockstep):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = lockstep
    plain, model, engine = job.configure(threshold=50).trained()

    def empty(when, moment):
        if job.rank == when == moment:
            deepspeed.get_accelerator().empty_cache()

    for moment in range(3):
        empty(0, moment)
        if job.rank == 0:
            with torch.no_grad():
                same(tiny.lm_loss(engine, 9, 0), tiny.lm_loss(plain, 9, 0))
            same(model.lm_head.weight.detach().clone(), plain.lm_head.weight.detach())
        dist.barrier()
        loss = tiny.lm_loss(engine, 0, job.rank)
        empty(1, moment)
        engine.backward(loss)
        empty(2, moment)
        engine.step()
        job.train_plain(plain, steps=1)
        same(ds_peft_patch.full_state_dict(model), plain.state_dict())
    job.train(engine, steps=1)
    assert moved_by(lambda: job.train(engine, steps=1)) == ids(model, True)


def in_a_gather(param):
    with deepspeed.zero.GatheredParameters([param], modifier_rank=0):
        param.data[0] += 1


def dropped_write(param):
    if hasattr(param, "ds_id"):
        with ds_peft_patch.gathered(param):
            param.data.zero_()


def on_one_ranks_shard(param):
    if not hasattr(param, "ds_id"):
        param.data.view(-1)[0] = 3
    elif dist.get_rank() == 0:
        param.ds_tensor.data[0] = 3


def other_shard(param):
    holder = getattr(param, "ds_tensor", param)
    holder.data = holder.data * 0.5


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("has_engine", [True, False])
def test_no_change_to_a_frozen_weight_is_missed(job, has_engine):
    plain, model = (tiny.lora(model).eval() for model in job.pair())
    run = job.engine(model) if has_engine else model
    changes = [lambda param: param.data.mul_(2), in_a_gather, dropped_write, on_one_ranks_shard, other_shard]
    acts = [
        lambda each, change=change: change(each.base_model.model.model.layers[1].mlp.up_proj.weight)
        for change in changes
    ]
    state = {key: value * 0.9 for key, value in plain.state_dict().items()}
    acts += [lambda each: each.merge_adapter(), lambda each: each.unmerge_adapter()]
    acts += [lambda each: each.load_state_dict(state), lambda each: each.bfloat16().float()]
    with torch.no_grad():
        run(tiny.ids())
        for act in acts:
            act(plain)
            act(model)
            same(run(tiny.ids()).logits, plain(tiny.ids()).logits, 1e-4)
            assert not moved_by(lambda: run(tiny.ids()))
    shard = model.lm_head.weight.ds_tensor
    assert not shard.is_cpu or {type(copy.deepcopy(shard)), type(pickle.loads(pickle.dumps(shard)))} == {torch.Tensor}


@pytest.mark.zero3(world_size=2)
def test_checkpoint_and_a_view_from_before_reach_what_is_kept(job):
    plain, model = map(tiny.lora, job.pair())
    view, engine = model.lm_head.weight.ds_tensor.data, job.engine(model)
    engine.save_checkpoint(job.folder)
    job.train(engine)
    view.zero_()
    assert not engine(tiny.ids()).logits.any()
    model.get_input_embeddings().weight.data.mul_(2)
    engine(tiny.ids())
    engine.load_checkpoint(job.folder)
    same(engine(tiny.ids()).logits, plain(tiny.ids()).logits)


@pytest.mark.zero3(world_size=2)
def test_gather_by_the_user_reuses_what_is_kept(job):
    plain, model, _ = job.trained()
    count = dist.group.WORLD._get_backend(torch.device(tiny.device()))._get_sequence_number_for_group
    before = count()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        same(model.state_dict(), plain.state_dict())
    with ds_peft_patch.gathered(model):
        same(model.state_dict(), plain.state_dict())
    assert count() == before
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("has_engine", [False, True])
@pytest.mark.parametrize("models", [1.6, 2.4])
def test_reference_model_uses_what_the_budget_has_left(job, models, has_engine):
    limit = int(models * TOTAL)
    plain, reference = job.configure(zero=budget(limit)).pair(num_hidden_layers=LAYERS)
    model = tiny.lora(job.partitioned(type(plain), job.folder / "base"))
    run = deepspeed.initialize(model=reference, config=job.config)[0] if has_engine else reference
    engine = job.engine(model)
    with Held(torch.nn.ModuleList([model, reference])) as held:
        for _ in range(3):
            with transfers() as moved:
                with torch.no_grad():
                    same(run(tiny.ids()).logits, plain(tiny.ids()).logits)
                job.train(engine, steps=1)
    assert held.peak <= limit
    assert not set(moved) & set(ids(model, False))
    share = elements(moved, reference) / TOTAL
    assert share == 0 if models > 2 else 0.4 < share < 0.9


@pytest.mark.zero3(world_size=2)
def test_rank_0_names_the_setting_that_would_stop_the_moving(job, caplog):
    def line(**zero):
        caplog.clear()
        _, model = job.configure(zero=zero).pair(num_hidden_layers=LAYERS)
        with caplog.at_level(logging.INFO, "ds_peft_patch"), contextlib.ExitStack() as stack:
            job.train(engine := job.engine(tiny.lora(model)), steps=5)
            stack.callback(engine.destroy)
        assert engine.zero_max_live_parameters() == zero["stage3_max_live_parameters"]
        lines = [message for message in caplog.messages if "a step moves" in message]
        assert len(lines) == (job.rank == 0)
        dist.broadcast_object_list(lines := lines or [""])
        return lines[0]

    tight = line(**budget(3 * BLOCK))
    assert re.search(r"the device has used [\d.]+\w?B of [\d.]+\w?B, and a step moves \d+kB", tight)
    assert "The whole model is kept" in line(**budget(int(re.search(r"reuse_distance at (\d+)", tight)[1])))
