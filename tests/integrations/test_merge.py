import random

import deepspeed
import peft
import pytest
import tiny
import torch
from deepspeed.runtime.zero import GatheredParameters
from harness import gathered_names, same, saved, transfers, weights
from torch import nn
from transformers.pytorch_utils import Conv1D

import ds_peft_patch
from ds_peft_patch.integrations.peft import merge
from ds_peft_patch.weights import product

pytestmark = pytest.mark.versions
SETTINGS = [
    pytest.param({}, marks=pytest.mark.zero3(world_size=1), id="1 rank"),
    pytest.param({"threshold": 10**6}, marks=pytest.mark.zero3(world_size=1), id="1 rank, all persistent"),
    pytest.param({"bf16": True, "threshold": 1100}, marks=pytest.mark.zero3(world_size=2), id="bf16, some persistent"),
    pytest.param({"offload": True}, marks=pytest.mark.zero3(world_size=3), id="3 ranks, offload"),
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_merge_train_on_and_save(job, settings):
    plain, model, engine = job.configure(**settings).trained()
    with transfers() as moved:
        for step in ("merge_adapter", "unmerge_adapter"):
            for each in (plain, model):
                getattr(each, step)()
            job.same_weights(model, plain)
    assert set(moved) <= {param.ds_id for name, param in model.named_parameters() if "lora_" in name}
    job.train_plain(plain, steps=1)
    job.train(engine, steps=1)
    plain, model = plain.merge_and_unload(), model.merge_and_unload(progressbar=True, safe_merge=True)
    job.same_weights(model, plain)
    assert settings.get("threshold") or not gathered_names(model)
    same(model(tiny.ids()).logits, plain(tiny.ids()).logits, 0.25 if settings.get("bf16") else 2e-5)
    model.save_pretrained(job.folder / "merged")
    same(saved(job.folder / "merged"), weights(model), 0)


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.zero3(world_size=n)) for n in (1, 2, 3, 4)])
def test_merge_on_shards_equals_merge_on_whole_layers(job, ranks, monkeypatch):
    draw = random.Random(ranks)
    monkeypatch.setattr(product, "_CPU_TILE", 20)  # Tiny layers, too, then take several tiles.
    for _ in range(10):
        job.configure(bf16=draw.random() < 0.5)
        kind, sizes = draw.choice([nn.Linear, nn.Embedding, Conv1D]), draw.choices([1, 2, 3, 11, 24], k=2)
        options = {"r": draw.randint(1, 4), "lora_alpha": draw.randint(1, 9), "use_rslora": draw.random() < 0.5}
        upcast, results = draw.random() < 0.5, []
        for fast in (True, False):
            _, base = job.module_pair(lambda kind=kind, sizes=sizes: nn.Sequential(kind(*sizes)))
            config = peft.LoraConfig(
                target_modules=["0"], init_lora_weights=False, fan_in_fan_out=kind is Conv1D, **options
            )
            model = peft.get_peft_model(base, config, autocast_adapter_dtype=upcast)
            with monkeypatch.context() as patched, transfers() as moved:
                if not fast:
                    patched.setattr(merge, "plain_lora_weight", lambda _: None)
                results.append(weights(model.merge_and_unload()))
            assert bool(moved) != fast
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-2 if job.dtype == torch.bfloat16 else 1e-6)


@pytest.mark.zero3(world_size=2)
def test_merge_moves_no_frozen_weight(job):
    plain, model = map(tiny.lora, job.pair())
    with transfers() as moved:
        merged = model.merge_and_unload(safe_merge=True)
    assert not moved
    job.same_weights(merged, plain.merge_and_unload())


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("dora", [False, True])
def test_fresh_adapter_that_differs_by_rank_merges_as_rank_zeros(job, dora):
    plain, model = (tiny.lora(model, use_dora=dora) for model in job.pair())
    for param in model.parameters():
        if param.requires_grad:
            param.data += job.rank
    job.same_weights(model.merge_and_unload(), plain.merge_and_unload())


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("dora", [False, True])
def test_safe_merge_refuses_on_every_rank(job, dora):
    model = tiny.lora(job.pair()[1], use_dora=dora)
    layer = model.base_model.model.model.layers[0 if dora else 1].self_attn.q_proj
    layer.lora_B["default"].weight.data[-1, 0] = torch.inf
    before = weights(model)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_and_unload(safe_merge=True)
    same(weights(model), before, 0)
    assert not layer.merged
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_several_adapters(job):
    *pair, engine = job.trained()
    for model in pair:
        torch.manual_seed(1)
        model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
        model.add_weighted_adapter(["default", "other"], [0.7, 0.2], "mix", combination_type="cat")
        model.set_adapter("mix")
    same(engine(input_ids=tiny.ids()).logits, pair[0](input_ids=tiny.ids()).logits)
    for model in pair:
        model.set_adapter("default")
    job.train_plain(pair[0], steps=1)
    job.train(engine, steps=1)
    engine.save_checkpoint(job.folder / "checkpoint")
    plain, model = (model.merge_and_unload(adapter_names=["mix", "other"]) for model in pair)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_disabling_a_merged_adapter_unmerges_inside_forward(job):
    plain, model, engine = job.trained()
    for each, run in ((plain, plain), (model, engine)):
        each.merge_adapter()
        with each.disable_adapter(), torch.no_grad():
            each.logits = run(input_ids=tiny.ids()).logits
    same(model.logits, plain.logits)
    job.same_weights(model.unload(), plain.unload())


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("adapter", [{}, {"modules_to_save": ["lm_head"]}])
def test_tying_in_the_saved_config(job, adapter):
    plain, model, _ = job.trained(tied=True, **adapter)
    model.merge_and_unload().save_pretrained(job.folder / "merged", max_shard_size="20KB")
    with ds_peft_patch.disabled():
        loaded = job.plain(tiny.LlamaForCausalLM, job.folder / "merged")
    assert loaded.config.tie_word_embeddings == (not adapter)
    same(loaded(tiny.ids()).logits, plain(tiny.ids()).logits)


@pytest.mark.zero3(world_size=2)
def test_merged_model_trains_under_a_new_engine(job):
    plain, model = (each.merge_and_unload().requires_grad_() for each in job.trained()[:2])
    job.train_plain(plain)
    job.train(job.engine(model))
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("modifier_rank", [None, 0])
def test_merge_inside_the_users_gather_is_kept(job, modifier_rank):
    plain, model, _ = job.trained()
    with GatheredParameters(list(model.parameters()), modifier_rank):
        model = model.merge_and_unload()
    job.same_weights(model, plain.merge_and_unload())


@pytest.mark.zero3(world_size=2)
def test_one_rank_merges_and_saves_inside_the_users_gather(job):
    plain, model, _ = job.trained()
    with GatheredParameters(list(model.parameters())):
        if job.rank == 0:
            model.merge_and_unload().to(torch.bfloat16).save_pretrained(job.folder / "merged")
    torch.distributed.barrier()
    same(saved(job.folder / "merged"), plain.merge_and_unload().to(torch.bfloat16).state_dict(), 1e-2)


@pytest.mark.zero3(world_size=2)
def test_multihead_attention_is_refused_before_anything_changes(job):
    _, model = job.module_pair(lambda: nn.Sequential(nn.Linear(6, 6), nn.MultiheadAttention(6, 2)))
    with pytest.raises(ds_peft_patch.UnsupportedError, match="MultiheadAttention"):
        tiny.lora(model, ["0", "1"])
    assert type(model[0]) is nn.Linear


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("inside_a_gather", [False, True])
def test_4_bit_base_merges_and_unmerges(job, inside_a_gather):
    def build():
        torch.manual_seed(0)
        base = nn.Sequential(bnb.nn.Linear4bit(64, 64, bias=False, quant_storage=torch.float32, quant_type="nf4"))
        base.is_loaded_in_4bit = True
        return tiny.lora(base.to(tiny.device()), ["0"])

    bnb, x = pytest.importorskip("bitsandbytes"), tiny.noise(2, 64)
    plain, model = build(), job.partition(build())
    for verb in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=inside_a_gather):
            getattr(model, verb)()
        getattr(plain, verb)()
        same(model(x), plain(x), 0)
        assert all(hasattr(param, "ds_id") for param in model.parameters())
        assert not gathered_names(model)
    with pytest.raises(ds_peft_patch.UnsupportedError, match=r"quantized \(bitsandbytes Params4bit\)"):
        model.base_model.model[0].weight.data.zero_()


@pytest.mark.zero3(world_size=2)
def test_one_rank_merges_what_was_gathered_by_hand(job):
    plain, model = map(tiny.lora, job.pair())
    for param in model.parameters():
        getattr(param, "all_gather", int)()
    if job.rank == 0:
        same(model.merge_and_unload().state_dict(), plain.merge_and_unload().state_dict())
    torch.distributed.barrier()


@pytest.mark.zero3(world_size=2)
def test_merge_passes_over_a_layer_with_no_inputs(job):
    config = peft.LoraConfig(r=2, target_modules=["0", "1"], init_lora_weights=False)
    plain, model = job.module_pair(lambda: peft.get_peft_model(nn.Sequential(nn.Linear(0, 3), nn.Linear(3, 3)), config))
    job.same_weights(model.merge_and_unload(), plain.merge_and_unload())
