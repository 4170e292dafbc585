"""`p.grad` and `zero_grad`, between backward and step."""

import warnings
from unittest import mock

import accelerate
import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedEngineWrapper
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from harness import same, transfers, weights
from loops import ADAMW, SETTINGS, both, compare, loops, squares
from torch import nn

import ds_peft_patch
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.step import accumulation

pytestmark = pytest.mark.versions


def read(loop):
    for param in loop.params:
        for value in (param.grad, param.grad.data.norm(), param.grad.abs().max(), param.grad.sum(), param.grad[-1]):
            loop.see(value)
    loop.see(loop.params[0].grad is loop.params[0].grad)
    with deepspeed.zero.GatheredParameters(loop.params):
        loop.see(loop.params[0].grad * loop.params[0])


def clip(loop):
    loop.see(nn.utils.clip_grad_norm_(loop.params, 0.3))
    loop.see(nn.utils.clip_grad_norm_(loop.params, 0.05, norm_type=torch.inf))
    nn.utils.clip_grad_value_(loop.params, 0.02)
    loop.see(loop.params[0].grad)


def change(loop):
    first, bias, second, other, last, _ = loop.params
    first.grad[2:] = 0
    bias.grad *= -3
    bias.grad.add_(bias.data, alpha=0.1)
    second.grad.data = second.grad.T / 2
    other.grad.zero_()
    last.grad.zero_().add_(0.25)
    loop.see(bias.grad.max())
    loop.see(other.grad)


def assign(loop):
    first, bias, second, *_ = loop.params
    old = first.grad
    first.grad = old.flip(0) * 2
    bias.grad, second.grad = None, None
    loop.see(bias.grad)
    second.grad = torch.full_like(second, 0.1)
    for value in (old, first.grad, second.grad):
        loop.see(value)


@pytest.mark.parametrize("settings", SETTINGS)
def test_gradients_are_read_clipped_changed_and_assigned_as_in_torch(job, settings):
    def batch(loop):
        loop.backward()
        if loop.at_boundary:
            edit(loop)

    job.configure(**settings)
    for edit in (read, clip, change, assign):  # noqa: B007
        ours = both(job, batch)
        assert all(param.grad is None for param in ours.params)


@pytest.mark.parametrize("settings", SETTINGS)
def test_zero_grad_drops_only_what_no_step_has_followed(job, settings):
    def batch(loop):
        if not loop.is_plain:
            drop(loop)  # In the middle of an accumulation too.
            loop.backward(seed=1)
            drop(loop)
            assert all(param.grad is None or not param.grad.any() for param in loop.params)
        loop.backward()

    job.configure(**settings)
    for drop in [  # noqa: B007
        lambda loop: loop.run.zero_grad(),
        lambda loop: loop.model.zero_grad(set_to_none=False),
        lambda loop: loop.optimizer.zero_grad(),
    ]:
        both(job, batch)


@pytest.mark.zero3(world_size=2)
def test_deepspeeds_optimizer_drops_the_whole_accumulation_as_on_stock(job):
    def batch(loop):
        (loop.optimizer if loop.is_plain else loop.run.optimizer).zero_grad()
        loop.backward()
        loop.model[0].zero_grad()

    both(job.configure(gradient_accumulation_steps=2), batch)


@pytest.mark.zero3(world_size=2)
def test_batch_of_a_large_accumulation_is_dropped_from_the_second_time_on(job, monkeypatch):
    def batch(loop):
        if loop.count == 1 or not loop.is_plain:
            loop.backward(seed=1)
        if not loop.is_plain:
            loop.run.zero_grad()
        loop.backward()

    monkeypatch.setattr(accumulation, "SMALL", 0)
    with pytest.warns(ds_peft_patch.PatchWarning, match="could not drop the last batch"):
        both(job.configure(gradient_accumulation_steps=2), batch)


@pytest.mark.zero3(world_size=3)
def test_gradients_that_a_script_holds_keep_their_values(job):
    def batch(loop):
        loop.backward(seed=1)
        held.append([param.grad.detach() for param in loop.params])
        loop.model.zero_grad()
        loop.backward()
        for param, grad in zip(loop.params, held[-1], strict=True):
            param.grad.sub_(grad, alpha=0.5)
        held.append([param.grad for param in loop.params])
        loop.see(held[-3 if loop.count else -1][0])

    held = []
    ours = both(job.configure(fp16=True), batch)
    held.clear()
    ours.backward()
    assert not ours.run.optimizer.parameter_offload._zero_patch.gradients.accumulation._kept


@pytest.mark.zero3(world_size=2)
def test_clipping_makes_one_exchange_and_gathers_nothing(job):
    _, model, engine = job.trained()
    engine.backward(tiny.lm_loss(engine, 0, job.rank))
    count = dist.group.WORLD._get_backend(torch.device(tiny.device()))._get_sequence_number_for_group
    before, rounds = count(), mock.patch.object(Transport, "exchange", autospec=True, side_effect=Transport.exchange)
    with transfers() as moved, rounds as rounds:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        logged = sum(param.grad.norm() ** 2 for param in model.parameters() if param.grad is not None) ** 0.5
    assert (moved, rounds.call_count, count() - before) == ([], 1, 1)
    assert norm > 0.1
    assert logged.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("others", ["step", "wait"])
def test_one_rank_logs_gradients(job, others):
    def batch(loop):
        loop.backward()
        nn.utils.clip_grad_norm_(loop.params[:2], 0.1)
        if job.rank == 1:
            loop.see(nn.utils.clip_grad_norm_(loop.params, torch.inf))
            loop.see(loop.params[2].grad.norm(1))
            loop.see(loop.params[0].grad)
        if others == "wait":
            dist.barrier()

    warnings.simplefilter("error", ds_peft_patch.PatchWarning)
    both(job.configure(fp16=True), batch)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize(
    "edit",
    [
        lambda loop: loop.run.zero_grad(),
        lambda loop: nn.utils.clip_grad_norm_(loop.params, 0.01),
        lambda loop: nn.utils.clip_grad_value_(loop.params, 0.01),
        lambda loop: setattr(loop.params[0], "grad", torch.ones_like(loop.params[0])),
    ],
)
def test_change_on_one_rank_does_nothing_as_on_stock_and_warns(job, edit):
    def batch(loop):
        loop.backward()
        if job.rank == 0 and not loop.is_plain:
            edit(loop)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        both(job, batch)
    assert job.rank or any("every rank" in str(warning.message) for warning in caught)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("offload", [False, True])
def test_deepspeeds_accessors_agree_with_grad(job, offload):
    def batch(loop):
        loop.backward()
        nn.utils.clip_grad_norm_(loop.params, 0.1)
        param = loop.params[0]
        loop.see(grad := param.grad.clone() if loop.is_plain else safe_get_full_grad(param))
        param.grad.copy_(3 * grad) if loop.is_plain else safe_set_full_grad(param, 3 * grad)
        loop.see(param.grad)

    ours = both(job.configure(offload=offload, gradient_clipping=0.0), batch, build=lambda: nn.Linear(5, 4))
    assert offload or safe_get_full_grad(ours.params[0]).cpu().allclose(ours.seen[-1])  # as loggers under accelerate do


@pytest.mark.zero3(world_size=2)
def test_clipping_does_not_hide_an_overflow(job):
    _, ours = loops(job.configure(fp16=True))
    for edit in (nn.utils.clip_grad_value_, nn.utils.clip_grad_norm_):
        ours.backward(lambda model, x: 1e4 * squares(model, x))
        edit(ours.params, 0.1)
        ours.step()
    assert ours.run.skipped_steps == 2
    same({name: value.float() for name, value in weights(ours.model).items()}, ours.start, 0)


@pytest.mark.zero3(world_size=2)
def test_gradients_of_autograd_grad_are_averaged_when_assigned(job):
    def batch(loop):
        grads = [torch.autograd.grad(squares(loop.run, x), loop.params) for x in loop.batches(0)]
        for param, *each in zip(loop.params, *grads, strict=True):
            param.grad = sum(each) / len(each)

    both(job, batch, optimizer=ADAMW)


@pytest.mark.zero3(world_size=2)
def test_hooks_see_this_ranks_gradient(job):
    def clear(param):
        param.grad.zero_()

    plain, ours = loops(job)
    for loop in (plain, ours):
        loop.params[0].register_hook(lambda grad: 2 * grad)
        loop.params[2].register_post_accumulate_grad_hook(clear)
        loop.backward()
        loop.step()
    compare(plain, ours)


@pytest.mark.zero3(world_size=2)
def test_accumulation_outlives_turning_the_plugin_off_and_on(job):
    plain, ours = loops(job.configure(gradient_accumulation_steps=3))
    for index in range(6):
        for loop in (plain, ours):
            with ds_peft_patch.disabled() if index in (1, 5) else torch.enable_grad():
                loop.backward()
                loop.step()
    compare(plain, ours)


@pytest.mark.zero3(world_size=2)
def test_accumulation_under_accelerate_outlives_zero_grad(job):
    plain, ours = loops(job.configure(gradient_accumulation_steps=2))
    wrapper = DeepSpeedEngineWrapper(ours.run)
    for _ in range(4):
        plain.backward()
        options = {} if tiny.older(accelerate, "1.8") else {"sync_gradients": ours.at_boundary}
        wrapper.backward(squares(ours.run, *ours.batches(0)), **options)
        ours.model.zero_grad()
        plain.step()
        ours.count += 1
    compare(plain, ours)


@pytest.mark.zero3(world_size=2)
def test_engine_trains_on_after_another_has_been_made_for_evaluation(job):
    def batch(loop):
        if loop.count == 1 and not loop.is_plain:
            deepspeed.initialize(model=loop.model, config=job.config)
        loop.backward()

    both(job, batch)
