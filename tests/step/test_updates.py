"""Weights that are frozen and unfrozen during a run, and optimizers that need more than flat shards."""

import functools
import warnings

import pytest
import torch
import transformers as tf
from harness import same, weights
from loops import ADAMW, SETTINGS, SGD, both, compare, loops, mlp
from torch import nn

import ds_peft_patch

pytestmark = pytest.mark.versions
SCHEDULE = [[4], [4], [0, 4], [2], [0, 2, 4], [0], [0, 2, 4]]


def choose(model, trained):
    for index, layer in enumerate(model):
        layer.requires_grad_(index in trained)
    return model


def follow_schedule(loop):
    choose(loop.model, SCHEDULE[loop.count // loop.window])
    loop.backward()


def in_groups(make):
    """The first is all frozen at the start."""
    return lambda params: make([{"params": (params := list(params))[:2], "lr": 0.02}, {"params": params[2:]}])


@pytest.mark.parametrize("settings", SETTINGS)
def test_layers_are_frozen_and_unfrozen_as_in_torch(job, settings):
    job.configure(**settings)
    for optimizer, at_start in [(SGD, [4]), (ADAMW, [4]), (ADAMW, [0, 2, 4])]:
        build = functools.partial(lambda trained: choose(mlp(), trained), at_start)
        both(job, follow_schedule, len(SCHEDULE), build=build, optimizer=in_groups(optimizer))


@pytest.mark.zero3(world_size=2)
def test_deepspeeds_cpu_adam_counts_each_weights_steps(job, cpu_adam):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    kinds = iter([torch.optim.AdamW, DeepSpeedCPUAdam])
    optimizer = lambda params: next(kinds)(params, **ADAMW.keywords)  # noqa: E731
    both(job.configure(offload=True), follow_schedule, 7, build=lambda: choose(mlp(), [4]), optimizer=optimizer)


@pytest.mark.zero3(world_size=2)
def test_parameter_group_that_is_added_later(job):
    def batch(loop):
        if loop.count == 1:
            loop.optimizer.add_param_group({"params": list(loop.model[0].requires_grad_().parameters()), "lr": 0.1})
        loop.backward()

    both(job, batch, build=lambda: choose(mlp(), [2, 4]), optimizer=lambda params: ADAMW(list(params)[2:]))


@pytest.mark.zero3(world_size=2)
def test_weight_that_no_rank_has_used_is_left_alone(job):
    def batch(loop):
        loop.backward(lambda model, x: (model if loop.count % 2 else loop.model[0])(x).square().mean())

    both(job, batch, 5, optimizer=ADAMW)


@pytest.mark.zero3(world_size=2)
def test_other_optimizers_run_on_with_a_warning(job):
    _, ours = loops(job, lambda: choose(mlp(), [2, 4]), functools.partial(torch.optim.RMSprop, momentum=0.9))
    ours.backward()
    ours.step()
    before = weights(choose(ours.model, [0, 2]))
    with pytest.warns(ds_peft_patch.PatchWarning) as caught:
        ours.backward()
        ours.step()
    for text in ("now gets gradients, but is not trained", "RMSprop leaves them as they are"):
        assert any(text in str(warning.message) for warning in caught)
    assert [name[0] for name, value in weights(ours.model).items() if not value.equal(before[name])] == ["2", "2"]


class Lars(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, by_norm=True):
        super().__init__(params, {"lr": lr, "by_norm": by_norm})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in [param for param in group["params"] if param.grad is not None]:
                param -= group["lr"] * param.grad * (param.norm() / param.grad.norm() if group["by_norm"] else 1)


ADAFACTOR = functools.partial(tf.Adafactor, lr=0.1, relative_step=False)


@pytest.mark.parametrize("settings", SETTINGS)
def test_optimizer_that_looks_at_shapes_gets_whole_weights(job, settings):
    job.configure(**settings)
    for optimizer in (ADAFACTOR, Lars):
        both(job, follow_schedule, 5, optimizer=in_groups(optimizer))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has no Muon")
@pytest.mark.zero3(world_size=1)
def test_muon(job):
    build = lambda: nn.Sequential(nn.Linear(5, 7, bias=False), nn.Linear(7, 3, bias=False))  # noqa: E731
    both(job, lambda loop: loop.backward(), 1, build=build, optimizer=functools.partial(torch.optim.Muon, lr=0.1))


@pytest.mark.zero3(world_size=2)
def test_only_an_optimizer_that_looks_at_shapes_warns_when_the_weights_are_large(job):
    job.configure(zero={"stage3_max_live_parameters": 100})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        both(job, lambda loop: loop.backward(), optimizer=functools.partial(Lars, by_norm=False))
    assert not [warning for warning in caught if warning.category is ds_peft_patch.PatchWarning]
    with pytest.warns(
        ds_peft_patch.PatchWarning, match="Adafactor seems to update a weight by its shape.*exceed stage3_max"
    ):
        loops(job, optimizer=ADAFACTOR)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize(("optimizer", "at_start"), [(ADAMW, [4]), (ADAFACTOR, [0, 2, 4])])
def test_run_is_resumed_and_its_checkpoint_loads_without_the_plugin(job, optimizer, at_start):
    def start(trained=at_start):
        return loops(job, lambda: choose(mlp(), trained), optimizer)

    (plain, first), (_, second) = start(), start()
    for step in range(len(SCHEDULE)):
        if step == 4:
            first.run.save_checkpoint(job.folder)
            second.run.load_checkpoint(job.folder)
            second.count = first.count
        for loop in (plain, first if step < 4 else second):
            follow_schedule(loop)
            loop.step()
    compare(plain, second)
    saved = weights(first.model)
    with ds_peft_patch.disabled():
        _, stock = start([0, 2, 4])
        stock.run.load_checkpoint(job.folder)
        same(weights(stock.model), saved, 0)
        stock.backward()
        stock.step()
