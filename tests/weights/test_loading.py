import copy

import deepspeed
import peft
import pytest
import tiny
import torch
import transformers as tf
from harness import gathered_names, same, saved, transfers, weights, whole
from peft import set_peft_model_state_dict
from peft.utils.hotswap import hotswap_adapter
from torch import nn

import ds_peft_patch

pytestmark = pytest.mark.versions


@pytest.mark.zero3(world_size=3)
def test_load_state_dict(job):
    plain, model = job.pair()
    torch.manual_seed(1)
    state = tiny.llama().state_dict()
    for assign in (False, True):
        state = {key: value + 1 for key, value in state.items()}
        model.load_state_dict(state, assign=assign)
        same(weights(model), state, 0)
        assert all(hasattr(param, "ds_id") for param in model.parameters()), "no longer partitioned"
        assert not gathered_names(model)
    model.load_state_dict({key: value + job.rank for key, value in state.items()})
    model.load_state_dict(model.state_dict())
    same(weights(model), state, 0)
    model.load_state_dict(job.partitioned(type(plain), job.folder / "base").state_dict())
    same(weights(model), weights(plain), 0)


@pytest.mark.zero3(world_size=2)
def test_errors_are_torchs_own(job):
    plain, model = job.module_pair(lambda: nn.Linear(3, 5))
    for state in ({"weight": torch.ones(3, 5)}, {"weight": torch.ones(0), "extra": torch.ones(1)}):
        messages = []
        for each in (plain, model):
            with pytest.raises(RuntimeError) as raised:
                each.load_state_dict(state)
            messages.append(str(raised.value))
        assert messages[0] == messages[1]
    same(weights(model), weights(plain), 0)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("settings", [{}, {"threshold": 1000, "offload": True}])
def test_adapter_loaded_under_an_engine_survives_the_next_step(job, settings):
    plain, model, engine = job.configure(bf16=True, **settings).trained()
    state = {key: torch.full_like(value, 0.125) for key, value in peft.get_peft_model_state_dict(plain).items()}
    for each in (plain, model):
        trainable = [param.requires_grad_(False) for param in each.parameters() if param.requires_grad]
        set_peft_model_state_dict(each, dict(state), ignore_mismatched_sizes=True)
        for param in trainable:
            param.requires_grad_()
    same(peft.get_peft_model_state_dict(model), state, 0)
    job.train_plain(plain, steps=1)
    job.train(engine, steps=1)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("bf16", [False, True])
def test_adapters_loaded_after_the_engine(job, bf16):
    *pair, engine = job.configure(bf16=bf16).trained()
    adapter = str(job.save(tiny.lora(tiny.llama()), "adapter"))
    for model in pair:
        model.load_adapter(adapter, "default", is_trainable=True)
        model.load_adapter(adapter, "teacher", low_cpu_mem_usage=True)
    job.train(engine)
    job.train_plain(pair[0])
    job.same_weights(pair[1], pair[0], check_dtype=False)


@pytest.mark.zero3(world_size=2)
def test_hotswap(job):
    plain, model, _ = job.trained()
    adapter = str(job.save(tiny.lora(tiny.llama()), "adapter"))
    for each in (plain, model):
        hotswap_adapter(each, adapter, "default")
    assert all(hasattr(param, "ds_id") for param in model.parameters()), "no longer partitioned"
    same(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(plain), 0)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("adapter", [{}, {"modules_to_save": ["lm_head"]}])
def test_transformers_own_adapter_support(job, adapter):
    plain, model = job.pair()
    source = tiny.lora(job.plain(type(plain), job.folder / "base"), **adapter)
    for param in source.parameters():
        param.data += 0.01 * param.requires_grad
    folder = str(job.save(source, "adapter"))
    plain.load_adapter(folder)
    with job.zero3():
        model.load_adapter(folder)
        automatic = tf.AutoModelForCausalLM.from_pretrained(folder)
    for each in (model, automatic):
        same(weights(each), weights(plain), 0)
    job.engine(model.requires_grad_())
    model.save_pretrained(job.folder / "again")
    same(saved(job.folder / "again"), saved(job.save(plain, "want")), 0)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("threshold", [0, 200])
def test_deepspeed_checkpoint_resumes(job, threshold):
    plain, model, engine = job.configure(threshold).trained()
    engine.save_checkpoint(job.folder / "checkpoint")
    job.train(engine)
    engine.load_checkpoint(job.folder / "checkpoint")
    job.train(engine)
    job.train_plain(plain)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=3)
def test_cast_and_count(job):
    pair = job.pair()
    with transfers() as moved:
        plain, model = (model.to(torch.bfloat16) for model in pair)
    assert not moved
    same(weights(model), weights(plain), 0)
    same(model(tiny.ids()).logits, plain(tiny.ids()).logits, 0)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == plain.num_parameters(**options)


@pytest.mark.zero3(world_size=2)
def test_cast_under_an_engine(job):
    plain, model, engine = job.trained()
    for each in (plain, model):
        each.to(torch.bfloat16)
    same(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(plain), 0)
    with torch.no_grad():
        same(tiny.lm_loss(engine, 0, 0), tiny.lm_loss(plain, 0, 0), 1e-3)
    engine.empty_partition_cache()
    for each in (plain, model):
        each.float()
    job.train_plain(plain)
    job.train(engine)
    job.same_weights(model, plain)
    loss = tiny.lm_loss(engine, 0, 0)
    model.half()
    with pytest.raises(ds_peft_patch.UnsupportedError, match="middle of a step"):
        engine.backward(loss)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("threshold", [0, 200])
def test_deepcopy_is_independent_and_partitioned(job, threshold):
    plain, model = job.configure(threshold).pair(tie_word_embeddings=True)
    copies = [(copy.deepcopy(plain), copy.deepcopy(model))]
    engine = job.engine(model)
    for _ in range(2):
        job.train_plain(plain)
        job.train(engine)
        copies.append((copy.deepcopy(plain), copy.deepcopy(model)))
    for want, got in copies:
        same(got(tiny.ids()).logits, want(tiny.ids()).logits)
        assert all(hasattr(param, "ds_id") for param in got.parameters()), "no longer partitioned"
        assert not gathered_names(got)
        assert got.lm_head.weight is got.model.embed_tokens.weight
    job.train_plain(want)
    job.train(job.engine(got))
    job.same_weights(got, want)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("with_engine", [False, True])
def test_deepcopy_of_a_parametrized_layer(job, with_engine):
    plain, model = job.module_pair(lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 5))))
    original, inputs = job.engine(model) if with_engine else model, tiny.noise(2, 3)
    clone = copy.deepcopy(model)
    same(clone(inputs), plain(inputs))
    same(original(inputs), plain(inputs))

    def loss(model, step, rank):
        return model(tiny.noise(2, 3, seed=step + rank)).square().mean()

    job.train(job.engine(clone), loss)
    job.same_weights(model, plain)
    job.train_plain(plain, loss)
    job.same_weights(clone, plain)


@pytest.mark.zero3(world_size=2)
def test_deepcopy_by_one_rank_or_inside_a_gather_is_ordinary(job):
    plain, model = job.module_pair(lambda: nn.Linear(3, 5))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        same(copy.deepcopy(model).state_dict(), plain.state_dict(), 0)
    if job.rank == 0:
        same(copy.deepcopy(model).state_dict(), plain.state_dict(), 0)
    same(whole(model.bias), plain.bias, 0)


@pytest.mark.zero3(world_size=2)
def test_adalora_prunes_its_ranks(job):
    schedule = {"init_r": 4, "target_r": 2, "tinit": 0, "tfinal": 1, "total_step": 2, "deltaT": 1}
    pair = []
    for base in job.pair():
        torch.manual_seed(1)
        pair.append(peft.get_peft_model(base, peft.AdaLoraConfig(target_modules=["q_proj"], **schedule)))
    job.train_plain(pair[0])
    job.train(job.engine(pair[1]))
    for model in pair:
        names = [name for name, _ in model.get_base_model().named_parameters() if "lora_E" in name]
        model.peft_config["default"].rank_pattern = {name: [True, False, True, False] for name in names}
        model.base_model.update_and_allocate(5)
    job.same_weights(pair[1], pair[0])
    same(*map(peft.get_peft_model_state_dict, pair))


@pytest.mark.zero3(world_size=2)
def test_adapter_with_new_modules_is_added_after_the_engine_and_trained_by_the_next(job):
    plain, model, engine = job.trained()
    for each in (plain, model):
        torch.manual_seed(0)
        options = {"use_dora": True, "init_lora_weights": False, "modules_to_save": ["lm_head"]}
        each.add_adapter("second", peft.LoraConfig(target_modules=["k_proj"], **options))
        each.set_adapter("second")
    same(engine(input_ids=tiny.ids()).logits, plain(input_ids=tiny.ids()).logits)
    job.train(job.engine(model))
    job.train_plain(plain)
    job.same_weights(model, plain)
