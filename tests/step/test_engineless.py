import inspect
import re
import time
import warnings
from unittest import mock

import pytest
import tiny
import torch
from harness import Held, gathered_names, same, transfers
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_peft_patch
from ds_peft_patch.weights import pieces

MODELS = {
    "llama": (tiny.llama, lambda rank: {"input_ids": tiny.ids(rank=rank)}),
    "gpt2": (tiny.gpt2, lambda rank: {"input_ids": tiny.ids(rank=rank)}),
    "bert": (tiny.bert, lambda rank: {"input_ids": tiny.ids(rank=rank)}),
    "mixtral": (tiny.mixtral, lambda rank: {"input_ids": tiny.ids(rank=rank, length=2)}),
    "t5": (tiny.t5, lambda rank: {"input_ids": tiny.ids(rank=rank), "decoder_input_ids": tiny.ids()}),
    "clip": (tiny.clip, lambda rank: {"input_ids": tiny.ids(rank=rank), "pixel_values": tiny.noise(1, 3, 8, 8)}),
    "qwen2_vl": (tiny.qwen2_vl, lambda rank: tiny.qwen2_vl_batch(["", "iv", "i"][rank], rank=rank)),
}


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("name", MODELS)
def test_forward(job, name):
    build, batch = MODELS[name]
    plain, model = job.configure(offload=name == "llama").pair(build)
    want = plain(**batch(job.rank))[0]
    same(model(**batch(job.rank))[0], want)
    with torch.inference_mode():
        same(model.forward(**batch(job.rank))[0], want)
    assert not gathered_names(model)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)


class Mixed(nn.Module):
    """Reads its children's weights, keeps flat lists of them, and returns one."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.lstm = nn.LSTM(6, 6, batch_first=True)
        self.gains = nn.ParameterList([torch.randn(6)])

    def forward(self, x):
        return self.lstm(self.attention(x, x, x)[0])[0] * self.gains[0], self.gains[0]


@pytest.mark.gpu
@pytest.mark.skipif(tiny.on_standin(), reason="the stand-in has no recurrent cells")
@pytest.mark.zero3(world_size=2)
def test_gradients_to_inputs_of_a_plain_module(job):
    results = []
    for model in job.module_pair(Mixed):
        x = tiny.noise(1, 3, 6, seed=job.rank).requires_grad_()
        output, gain = model.requires_grad_(False)(x)
        results.append((output, gain, torch.autograd.grad(output.square().sum(), x)))
    same(*results)


@pytest.mark.zero3(world_size=2, timeout=40)
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}])
def test_backward_gathers_again_instead_of_holding_weights(job, checkpointing):
    job.configure(zero={"stage3_max_reuse_distance": 0})
    plain, model = (model.requires_grad_(False).train() for model in job.pair())
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
        model.requires_grad_(False)
    x = tiny.noise(1, 5, 32, seed=job.rank).requires_grad_()
    with Held(model) as held:
        loss = model(inputs_embeds=x, use_cache=False).logits.square().mean()
    assert held.peak
    while held.now():  # gloo's worker lets go of its last buffer in its own time.
        time.sleep(0.01)
    loss.backward()
    same(x.grad, torch.autograd.grad(plain(inputs_embeds=x).logits.square().mean(), x)[0])


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: (x @ self.weight).tanh(), x, use_reentrant=False)


@pytest.mark.zero3(world_size=2)
def test_weights_read_in_a_hook_a_replaced_forward_and_a_recomputation(job):
    results = []
    for model in job.module_pair(lambda: nn.Sequential(nn.Linear(3, 3), Recomputed(3, 3)).requires_grad_(False)):
        model[0].forward = lambda x, layer=model[0]: x @ layer.weight
        model[0].register_forward_pre_hook(lambda layer, args: args[0] + layer.bias)
        x = tiny.noise(2, 3).requires_grad_()
        results.append(torch.autograd.grad(model[1](model[0](x)).sum(), x))
    same(*results)


@pytest.mark.zero3(world_size=2)
def test_one_block_is_gathered_at_a_time(job):
    _, model = job.pair(tiny.qwen2)
    seen = []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.extend(gathered_names(model)))
    model(tiny.ids())
    assert set(seen) == {f"model.layers.1.{name}" for name, _ in model.model.layers[1].named_parameters()}


@pytest.mark.zero3(world_size=2)
def test_two_blocks_at_most_and_each_moves_once_in_each_direction(job, monkeypatch):
    job.configure(zero={"stage3_max_reuse_distance": 0})
    monkeypatch.setattr(pieces, "SMALLEST", 4000)
    plain, model = (model.requires_grad_(False) for model in job.pair(num_hidden_layers=5, vocab_size=999))
    block, x = [param.ds_id for param in model.model.layers[2].parameters()], tiny.noise(1, 5, 32).requires_grad_()
    for _ in range(3):
        with Held(model) as held, transfers() as moved:
            got, want = (
                torch.autograd.grad(each(inputs_embeds=x).logits.square().mean(), x) for each in (model, plain)
            )
        same(got, want)
        assert held.peak <= 2 * sum(param.numel() for param in model.model.layers[2].parameters())
        assert sorted(key for key in moved if key in block) == sorted(block * 2)


@pytest.mark.parametrize(
    "rows", [pytest.param(r, marks=pytest.mark.zero3(world_size=w)) for r, w in [(64, 2), (59, 3), (2, 3)]]
)
def test_large_linear_layer_is_gathered_in_pieces(job, rows, monkeypatch):
    job.configure(zero={"stage3_max_reuse_distance": 0})
    monkeypatch.setattr(pieces, "SMALLEST", 40)
    results = []
    for model in job.module_pair(lambda: nn.Linear(13, rows).requires_grad_(False)):
        x = tiny.noise(2, 1 + job.rank, 13, seed=job.rank).requires_grad_()
        with transfers() as moved:
            (grad,) = torch.autograd.grad((output := model(x)).sin().sum(), x, create_graph=True)
            results.append([output, grad, torch.autograd.grad(grad.square().sum(), x)])
        with torch.autocast(x.device.type, torch.bfloat16):
            assert model(x).dtype == torch.bfloat16
        results[-1] += [model(x[0, 0])] if job.rank == 1 else []
    same(*results)
    assert model.weight.ds_id not in moved
    torch.distributed.barrier()


@pytest.mark.zero3(world_size=1)
def test_one_rank_copies_nothing(job):
    plain, model = job.pair()
    layer, shared = model.model.layers[0].mlp.up_proj, []
    layer.register_forward_hook(lambda *_: shared.append(layer.weight.data_ptr() == layer.weight.ds_tensor.data_ptr()))
    with transfers() as moved:
        same(model(tiny.ids()).logits, plain(tiny.ids()).logits)
    assert shared == [True]
    assert not moved


@pytest.mark.zero3(world_size=2)
def test_gradient_for_a_weight_without_engine_is_refused(job):
    _, model = job.pair()
    with pytest.raises(ds_peft_patch.UnsupportedError, match=r"Linear, shape \(89, 32\).*no DeepSpeed engine"):
        tiny.lm_loss(model, 0, 0).backward()
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_in_place_change_of_a_saved_tensor_still_raises(job):
    _, model = job.module_pair(lambda: nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()).requires_grad_(False))
    output = model(tiny.noise(3).requires_grad_())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()


@pytest.mark.zero3(world_size=2)
def test_exception_releases_everything(job):
    _, model = job.module_pair(lambda: nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match=r"size|shapes"):
        model(tiny.noise(1, 4))
    assert not gathered_names(model)


@pytest.mark.gpu
@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("with_engine", [False, True])
def test_generate_to_different_lengths_and_alone(job, with_engine):
    plain, model, engine = job.trained() if with_engine else (*job.pair(), None)
    options = {"input_ids": tiny.ids(rank=job.rank), "max_new_tokens": 2 + 2 * job.rank, "do_sample": False}
    want = plain.generate(**options)
    with job.zero3():
        same(model.generate(**options), want, 0)
        same(model.generate(**options, synced_gpus=False), want, 0)
        if job.rank == 1:
            same(model.generate(**options), want, 0)
    torch.distributed.barrier()
    if engine:
        job.train_plain(plain)
        job.train(engine)
        job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("engine", [None, "lockstep off", "lockstep on"])
@pytest.mark.parametrize("fits", [True, False])
def test_lone_generate_moves_each_weight_once_or_tells_the_cost(job, engine, fits, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", str(int(engine == "lockstep on")))
    job.configure(zero={"stage3_max_live_parameters": 30_000 if fits else 20_000, "stage3_max_reuse_distance": 0})
    plain, model, *engines = job.trained() if engine else job.pair()
    options = {"input_ids": tiny.ids(), "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    if job.rank == 0:
        with transfers() as moved, warnings.catch_warnings(record=True) as warned:
            same(model.generate(**options), plain.generate(**options), 0)
        costs = [str(warning.message) for warning in warned if warning.category is ds_peft_patch.PatchWarning]
        assert (sorted(moved) == sorted(param.ds_id for param in model.parameters())) == fits
        assert len(costs) == (not fits)
        assert fits or re.search(r"stage3_max_live_parameters \(20,000\).* each token moves .* GB .* s", costs[0])
        assert not gathered_names(model)
    torch.distributed.barrier()
    for each in engines:
        job.train_plain(plain)
        job.train(each)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_one_rank_generates_while_the_other_evaluates(job):
    plain, model, engine = job.trained()
    with torch.no_grad():
        for each in (model, engine) if job.rank else ():
            same(each(tiny.ids()).logits, plain(tiny.ids()).logits)
    if job.rank == 0:
        same(*(each.generate(tiny.ids(), max_new_tokens=3, do_sample=False) for each in (model, plain)), 0)
    torch.distributed.barrier()


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("settings", [{}, {"bf16": True, "threshold": 100}])
def test_hand_over_to_an_engine_and_back(job, settings):
    plain, model = job.configure(**settings).pair()
    job.same(model(tiny.ids()).logits, plain(tiny.ids()).logits)
    for destroy in (False, True, True):
        engine = job.engine(model, lr=0.02)
        with mock.patch("ds_peft_patch.step.engineless.EnginelessRunner.call") as frames:
            job.train(engine)
        assert not frames.called
        job.train_plain(plain, lr=0.02)
        if destroy:
            engine.destroy()
        same(model(tiny.ids()).logits, plain(tiny.ids()).logits, 0.1 if settings else 2e-5)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_lora_trains_beside_a_frozen_encoder_and_through_a_frozen_critic(job):
    encoders = [model.requires_grad_(False) for model in job.pair(tiny.qwen2_vl)]
    critics = job.module_pair(lambda: nn.Conv3d(4, 1, 1).requires_grad_(False))
    plain, model = (tiny.lora(model, ["to_q", "to_out.0"]) for model in job.module_pair(tiny.easyanimate))

    def loss_with(encoder, critic):
        def loss(model, step, rank):
            text = encoder(input_ids=tiny.ids(step, rank), output_hidden_states=True).hidden_states[-1]
            video = model(tiny.noise(1, 4, 2, 8, 8, seed=rank), tiny.noise(1), encoder_hidden_states=text).sample
            return critic(video).square().mean()

        return loss

    job.train_plain(plain, loss_with(encoders[0], critics[0]))
    job.train(job.engine(model), loss_with(encoders[1], critics[1]))
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_plugin_enabled_after_the_model_was_built(job):
    with ds_peft_patch.disabled():
        plain, model = job.pair()
        trained_plain, trained, engine = job.trained()
    same(model(tiny.ids()).logits, plain(tiny.ids()).logits)
    job.train(engine)
    job.train_plain(trained_plain)
    job.same_weights(trained.merge_and_unload(), trained_plain.merge_and_unload())
    with ds_peft_patch.disabled(), pytest.raises(RuntimeError, match="'weight' must be 2-D"):
        model(tiny.ids())


@pytest.mark.zero3(world_size=2)
def test_hand_written_gathers_keep_working(job):
    plain, model = job.module_pair(lambda: nn.Sequential(nn.Linear(3, 3, bias=False)))
    model[0].register_forward_pre_hook(lambda layer, _: layer.weight.all_gather())
    model[0].register_forward_hook(lambda layer, *_: layer.weight.partition())
    same(model(tiny.noise(3)), plain(tiny.noise(3)))
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_compiled_model(job):
    plain, model = job.module_pair(lambda: nn.Sequential(nn.Embedding(89, 3), nn.Linear(3, 3)))
    same(torch.compile(model, backend="eager")(tiny.ids()), plain(tiny.ids()))
    assert not gathered_names(model)
