import contextlib
import copy
import functools
import random
import time
from unittest import mock

import pytest
import tiny
import torch
from harness import Held, gathered_names, same, transfers, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_peft_patch
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.ranks.transport import Transport

LAYERS, BLOCK, OUTSIDE = 8, 8384, 5728  # elements of one of tiny.llama's layers, and of all else


def budget(elements):
    return {"stage3_max_live_parameters": elements, "stage3_max_reuse_distance": elements}


def in_layers(model):
    return [param.ds_id for name, param in model.named_parameters() if ".layers." in name]


@pytest.mark.versions
@pytest.mark.parametrize("seed", [pytest.param(s, marks=pytest.mark.zero3(world_size=1 + s % 4)) for s in range(8)])
def test_training_equals_stock(job, seed, monkeypatch):
    draw, adapter, reentrant = random.Random(seed), seed % 5 != 0, [None, True, False][seed % 3]
    # DeepSpeed 0.16 by itself gathers small weights wrongly on gloo, and cannot recompute a frozen layer in this way.
    reentrant = True if tiny.OLD_STACK and adapter and reentrant is False else reentrant
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", str(seed // 4))
    job.configure(
        threshold=0 if tiny.OLD_STACK else draw.choice([0, 100]),
        bf16=seed % 4 == seed // 4,
        offload=draw.random() < 0.4,
        zero=budget(draw.choice([10**9, 3 * BLOCK, BLOCK])),
        gradient_accumulation_steps=draw.choice([1, 2]),
        gradient_clipping=draw.choice([0.0, 0.05]),
    )

    def run():
        _, model = job.module_pair(lambda: tiny.qwen2(num_hidden_layers=3, use_cache=False))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        engine, seen = job.engine(model := (tiny.lora(model) if adapter else model).train(), lr=0.02), []
        for step in range(4):
            engine.backward(loss := tiny.lm_loss(engine, step, job.rank))
            engine.step()
            seen.append((loss.item(), float(engine.get_global_grad_norm() or 0)))
        return seen, weights(model)

    with ds_peft_patch.disabled():
        want = run()
    with transfers() as moved:
        same(run(), want, 1e-5)
    assert moved or job.world == 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(7, 9), nn.Sequential(nn.Tanh(), nn.Linear(9, 7, bias=False))
        self.shift = nn.Parameter(torch.randn(7))

    def forward(self, x, how=""):
        hidden = self.hidden = self.first(x)
        self.kept = self.first.weight.detach()[1:]
        if how in ("checkpoint inside", "reentrant inside"):
            return checkpoint(self.second, hidden, use_reentrant=how[0] == "r") + x, self.shift
        return self.second(hidden) + x, self.shift


class Stack(nn.Module):
    _no_split_modules = ("Layer",)

    def __init__(self):
        super().__init__()
        self.entry, self.layers = nn.Linear(7, 7), nn.ModuleList(Layer() for _ in range(4))
        self.layers[2].second[1].weight = self.layers[0].second[1].weight
        self.layers[1].first.requires_grad_(False)

    def forward(self, x, route, how):
        x, extra = self.entry(x), 0
        for layer in [self.layers[index] for index in route]:
            if how == "parts from outside":
                x = layer.second(layer.first(x)) @ layer.first.weight[:7]
            if how == "checkpointed part from outside":
                x = checkpoint(layer.first, x, use_reentrant=False)[:, :7]
            output, shift = layer(x, how)
            extra = extra + layer.hidden.square().mean() + layer.kept.mean()
            x = x if how == "output unused" else output + shift
        return x.square().mean() + extra


WAYS = [(how, "0") for how in ("", "parts from outside", "checkpoint inside", "output unused")]
WAYS += [(how, "1") for how in ("", "checkpointed part from outside", "reentrant inside")]


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize(("how", "lockstep"), WAYS)
def test_blocks_that_are_shared_skipped_or_entered_sideways(job, how, lockstep, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", lockstep)
    routes = [[0, 1, 2, 3]] * 3 + [[3, 1, 1, 0, 2], [0, 1, 0, 2, 3], [0, 1, 2, 3]]
    routes += [[0, 2], [3], [], [0, 1, 2, 3]]

    def loss(model, step, rank):
        route = routes[(step + rank * int(lockstep)) % len(routes)]
        return model(tiny.noise(2, 7, seed=9 * step + rank), route, how)

    plain, model = job.configure(zero=budget(400)).module_pair(Stack)
    job.train_plain(plain, loss, len(routes), lr=0.002)
    with transfers() as moved:
        job.train(job.engine(model, lr=0.002), loss, len(routes))
    assert moved
    job.same_weights(model, plain)
    for ours, theirs in zip(model.layers, plain.layers, strict=True):  # Its memory has not served another block.
        same(ours.kept, theirs.kept, 0.05)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("blocks", [1, 2.2, 3.5, 6, 9.5])
def test_memory_stays_within_the_budget(job, blocks):
    limit = int(blocks * BLOCK)
    _, model = job.configure(zero=budget(limit)).pair(num_hidden_layers=LAYERS)
    engine = job.engine(model := tiny.lora(model))
    with Held(model) as held:
        job.train(engine, steps=3)
    assert limit // 3 < held.peak <= limit
    engine.empty_partition_cache()
    while held.now():  # gloo's worker lets go of its last buffer in its own time.
        time.sleep(0.01)


@pytest.mark.zero3(world_size=2)
def test_transfers_and_rounds_of_a_step(job, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", "1")
    _, model = job.configure(zero=budget(10**9) | {"stage3_max_reuse_distance": 0}).pair(num_hidden_layers=LAYERS)
    engine, reads, exchange = job.engine(model := tiny.lora(model)), set(), Transport.exchange
    job.train(engine)

    def recording(transport, post, *args):
        reads.update([(post.tag, post.entered)] if post.kind == Kind.READ else [])
        return exchange(transport, post, *args)

    with mock.patch.object(Transport, "exchange", recording), transfers() as moved:
        job.train(engine, steps=1)
    assert len(reads) <= 2 * (LAYERS + 3)
    assert sorted(moved) == sorted(in_layers(model) * 2)


@pytest.mark.zero3(world_size=2)
def test_next_block_travels_while_this_one_computes(job):
    _, model = job.configure(zero=budget(3 * BLOCK)).pair(num_hidden_layers=LAYERS)
    engine, layers, ahead = job.engine(model), model.model.layers, []
    job.train(engine)
    with transfers() as moved:
        layers[3].mlp.register_forward_hook(lambda *_: ahead.append(moved[-1]))
        layers[3].mlp.register_full_backward_pre_hook(lambda *_: ahead.append(moved[-1]))
        job.train(engine, steps=1)
    assert ahead == [max(param.ds_id for param in layers[index].parameters()) for index in (4, 2)]


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("blocks", [2.6, 9])
def test_write_reaches_a_block_that_is_kept_or_on_its_way(job, blocks):
    def negate(weight, *_):
        weight.data.neg_()

    models = plain, model, engine = job.configure(zero=budget(int(blocks * BLOCK))).trained()
    for each in models[:2]:
        layers = each.base_model.model.model.layers
        tiny.lm_loss(engine if each is model else plain, 0, 0)
        layers[1].mlp.up_proj.weight.data.mul_(2)
        hook = layers[0].register_forward_hook(functools.partial(negate, layers[1].mlp.gate_proj.weight))
        each.results = [tiny.lm_loss(engine if each is model else plain, 0, 0)]
        with torch.no_grad():
            each.results += [tiny.lm_loss(engine if each is model else plain, 0, 0) for _ in range(2)]
        hook.remove()
    same(model.results, plain.results)


@pytest.mark.zero3(world_size=2)
def test_checkpoints_pass_to_stock_and_back(job):
    plain, model = job.pair()
    job.train_plain(plain, lambda model, step, rank: tiny.lm_loss(model, 0, rank), steps=3, lr=0.02)
    for index, context in enumerate([contextlib.nullcontext, ds_peft_patch.disabled, contextlib.nullcontext]):
        with context():
            engine = job.engine(model := job.pair()[1], lr=0.02)
            if index:
                engine.load_checkpoint(job.folder / "checkpoint")
            job.train(engine, steps=1)
            engine.save_checkpoint(job.folder / "checkpoint")
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_hooks_that_are_taken_off_and_made_anew(job):
    """As TRL does around generating."""
    plain, model, engine = job.trained()
    offload = engine.optimizer.parameter_offload
    with ds_peft_patch.gathered(model), torch.no_grad(), transfers() as moved:
        for hooks in (offload.forward_hooks, offload.backward_hooks):
            while hooks:
                hooks.pop().remove()
        same(tiny.lm_loss(model, 0, 0), tiny.lm_loss(plain, 0, 0))
    assert not moved
    offload._register_deepspeed_module(model)
    job.train_plain(plain)
    with mock.patch.object(
        offload, "pre_sub_module_forward_function", wraps=offload.pre_sub_module_forward_function
    ) as ds:
        job.train(engine)
    assert not [call for call in ds.call_args_list if "MLP" in type(call.args[0]).__name__]
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_autocast_keeps_no_cast_weight(job):
    plain, model = (tiny.lora(model) for model in job.pair())
    engine, sizes = job.engine(model), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x.detach(), lambda x: x):
        layer = model.base_model.model.model.layers[1]
        layer.mlp.forward = torch.autocast(torch.device(tiny.device()).type, torch.bfloat16)(layer.mlp.forward)
        loss = tiny.lm_loss(engine, 0, 0)
    same(loss, tiny.lm_loss(plain, 0, 0), 2e-2)
    assert sizes
    assert 32 * 44 not in sizes


@pytest.mark.zero3(world_size=2)
def test_copy_and_disable_leave_the_blocks_behind(job):
    plain, model, engine = job.trained()
    with torch.no_grad():
        same(tiny.lm_loss(copy.deepcopy(model), 0, 0), tiny.lm_loss(plain, 0, 0))
    with ds_peft_patch.disabled():
        assert not [module for module in model.modules() if "_call_impl" in vars(module)]
        assert not [param for param in model.parameters() if param._backward_hooks]
        job.train(engine)
    job.train_plain(plain)
    job.same_weights(model, plain)
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("build", [tiny.t5, tiny.easyanimate, tiny.bert])
def test_blocks_are_found_without_an_entry_or_a_hint(job, build, monkeypatch):
    plain, model = job.module_pair(lambda: build().eval())
    monkeypatch.setattr(model, "_no_split_modules", None, raising=False)
    monkeypatch.setattr(type(model), "_no_split_modules", None, raising=False)
    batch = {"input_ids": tiny.ids()} | ({"decoder_input_ids": tiny.ids()} if build is tiny.t5 else {})
    if build is tiny.easyanimate:
        batch = {"hidden_states": tiny.noise(1, 4, 2, 8, 8), "timestep": tiny.noise(1)}
        batch["encoder_hidden_states"] = tiny.noise(1, 3, 32)

    def loss(model, *_):
        return model(**batch)[0].square().mean()

    job.train_plain(plain, loss, lr=0.01)
    with transfers() as moved:
        job.train(job.engine(model, lr=0.01), loss)
    assert len(set(moved)) > len(list(model.parameters())) / 2
    job.same_weights(model, plain)
