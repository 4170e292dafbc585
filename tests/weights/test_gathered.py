import random

import deepspeed
import pytest
import tiny
import torch
from deepspeed.runtime.zero import GatheredParameters
from harness import gathered_names, same, weights, whole
from torch import nn

import ds_peft_patch
from ds_peft_patch import gathered
from ds_peft_patch.weights import transfer

pytestmark = pytest.mark.versions


def linear():
    return nn.Linear(5, 7)


@pytest.mark.zero3(world_size=3)
def test_nesting_in_any_order(job):
    plain, model = job.module_pair(linear)
    contexts = [lambda: gathered(model), lambda: gathered(model, write=True)]
    contexts += [lambda rank=rank: GatheredParameters(list(model.parameters()), rank) for rank in (None, 0)]
    for outer in contexts:
        for inner in contexts:
            with outer():
                with inner():
                    same(model.weight, plain.weight, 0)
                same(model.weight, plain.weight, 0)
            assert not gathered_names(model)


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.zero3(world_size=n)) for n in (1, 3)])
def test_write_is_kept_whichever_rank_makes_it_and_dropped_on_error(job, ranks):
    plain, model = job.module_pair(linear)
    with gathered([model.weight, model.bias], write=True):
        if job.rank == ranks - 1:
            model.weight.data = model.weight.data.flip(0)
    same(whole(model.weight), plain.weight.flip(0), 0)
    with pytest.raises(KeyError if job.rank == 0 else ds_peft_patch.PeerError), gathered(model, write=True):
        model.bias.data.zero_()
        if job.rank == 0:
            raise KeyError("midway")
    same(whole(model.bias), plain.bias, 0)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("settings", [{}, {"threshold": 1000, "offload": True}])
def test_write_survives_the_next_step(job, settings):
    plain, model, engine = job.configure(bf16=True, **settings).trained()
    ours, deepspeeds = ([p for n, p in model.named_parameters() if factor in n] for factor in ("lora_A", "lora_B"))
    with gathered(ours, write=True), GatheredParameters(deepspeeds, modifier_rank=0):
        for param in [*ours, *deepspeeds, *(p for p in plain.parameters() if p.requires_grad)]:
            param.data.fill_(0.125)
    job.train_plain(plain, steps=1)
    job.train(engine, steps=1)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_engine_runs_inside_and_leaves_the_weights_whole(job):
    plain, model, engine = job.trained()
    with gathered(model), torch.no_grad():
        same(engine(input_ids=tiny.ids()).logits, plain(input_ids=tiny.ids()).logits)
        same(dict(model.named_parameters()), weights(plain))
    job.train(engine)
    job.train_plain(plain)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_gather_of_several_parameters_is_complete(job):
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        model = nn.Sequential(nn.Linear(1500, 1500, bias=False), nn.Linear(2, 2))
    want = whole(model[0].weight)
    for attempt in range(25):
        with GatheredParameters(list(model.parameters())):
            same(model[0].weight.clone(), want, 0)
        torch.full_like(want, attempt)  # So that the next gather does not land in memory that is right already.


@pytest.mark.zero3(world_size=3)
def test_full_state_dict(job):
    plain, model, _ = job.trained(tied=True)
    state = ds_peft_patch.full_state_dict(model)
    same(state, plain.state_dict())
    assert state["base_model.model.lm_head.weight"] is state["base_model.model.model.embed_tokens.weight"]
    assert all("lora_" in key for key in ds_peft_patch.full_state_dict(model, trainable_only=True))


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.zero3(world_size=n)) for n in (1, 2, 3, 4)])
def test_flat_gather_equals_deepspeeds_own(job, ranks, monkeypatch):
    draw = random.Random(ranks)
    for _ in range(8):
        job.configure(bf16=draw.random() < 0.5)
        monkeypatch.setattr(transfer, "OWN_TRANSFER", draw.choice([64, 600, 10**6]))
        monkeypatch.setattr(transfer, "BUNDLE", draw.choice([100, 1000, 10**6]))
        sizes = [draw.choices([1, 2, 3, 11, 24], k=2) for _ in range(4)]
        plain, model = job.module_pair(lambda sizes=sizes: nn.Sequential(*(nn.Linear(*size) for size in sizes)))
        state = ds_peft_patch.full_state_dict(model)
        assert not gathered_names(model)
        same(state, plain.state_dict(), 0)
        for name, param in model.named_parameters():
            with GatheredParameters(param):
                same(state[name], param.data, 0)


def test_ordinary_module_needs_no_process_group():
    model = linear()
    with gathered(model, write=True):
        model.bias.data.fill_(1)
    same(ds_peft_patch.full_state_dict(model)["bias"], torch.ones(7))
    with pytest.raises(TypeError, match="expected modules or parameters"):
        gathered("model")
