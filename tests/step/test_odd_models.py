"""Models with parts that DeepSpeed does not expect."""

import copy
import functools

import pytest
import tiny
import torch
from harness import same, weights
from torch import nn

pytestmark = pytest.mark.versions


class Growing(nn.Module):
    """It makes a parameter, and a module, in its first forward."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale = nn.Parameter(torch.full((5,), 2.0, device=x.device))
            self.first.shift = nn.Parameter(torch.full((5,), 0.5, device=x.device), requires_grad=False)
            self.late = nn.LayerNorm(5, device=x.device)
        return self.last(self.late(self.first(x) * self.scale) + self.first.shift)


class Hollow(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)
        self.prefix, self.anchor = nn.Parameter(torch.zeros(0, 5)), nn.Parameter(torch.zeros(0), requires_grad=False)
        self.pruned = nn.Sequential(nn.Linear(5, 0), nn.Linear(0, 5))

    def forward(self, x):
        hidden = torch.cat([self.prefix, self.first(x.to(self.anchor.device))])
        return self.last(hidden + self.pruned(hidden))


def with_gain(layer, hidden, *args, **kwargs):
    return type(layer).forward(layer, hidden * layer.gain, *args, **kwargs)


def loss(model, step, rank):
    return model(tiny.noise(2, 4, seed=7 * step + rank)).square().mean()


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("kept", [0, 10**9])
@pytest.mark.parametrize("kind", [Growing, Hollow])
def test_trains_saves_and_loads(job, kind, kept):
    plain, model = job.configure(zero={"stage3_max_reuse_distance": kept}).module_pair(kind)
    optimizer = torch.optim.SGD([param for param in plain.parameters() if param.requires_grad], lr=0.1)
    for step in range(3):
        (sum(loss(plain, step, rank) for rank in range(job.world)) / job.world).backward()
        optimizer.step()
        optimizer.zero_grad()
    job.train(engine := job.engine(model), loss, steps=3)
    same({name: value.clone() for name, value in model.state_dict().items()}, plain.state_dict())
    engine.save_checkpoint(job.folder)
    job.train(engine, loss, steps=1)
    engine.load_checkpoint(job.folder)
    with torch.no_grad():
        same(loss(engine, 9, 0), loss(plain, 9, 0))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("kind", [Growing, Hollow])
def test_runs_without_an_engine(job, kind):
    plain, model = job.module_pair(kind)
    with torch.no_grad():
        for step in range(2):
            same(loss(model, step, 0), loss(plain, step, 0))
        same(loss(copy.deepcopy(model), 0, 0), loss(plain, 0, 0))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("kept", [0, 10**9])
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_compiled_blocks(job, how, kept):
    plain, model = map(tiny.lora, job.configure(zero={"stage3_max_reuse_distance": kept}).pair())
    for each in (plain, model):  # Backward needs a weight that the block has itself.
        for layer in each.base_model.model.model.layers:
            layer.gain = nn.Parameter(torch.full((32,), 1.5, device=tiny.device()), requires_grad=False)
            layer.forward = functools.partial(with_gain, layer)
    layers = model.base_model.model.model.layers
    for index, layer in enumerate(layers):
        if how == "wrapped":
            layers[index] = torch.compile(layer, backend="aot_eager")
        else:
            layer.compile(backend="aot_eager")
    with torch.no_grad():
        same(model(tiny.ids()).logits, plain(tiny.ids()).logits)
    job.train_plain(plain)
    job.train(job.engine(model))
    same(list(weights(model).values()), list(weights(plain).values()))


class Peeking(nn.Module):
    """After a break in the graph, a frame meets a weight before the module that has it."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, hidden):
        return self.cast_and_call(self.linear.weight, self.linear, hidden)

    @staticmethod
    def cast_and_call(weight, module, hidden):
        torch._dynamo.graph_break()
        hidden = hidden.to(weight.dtype)
        return module(hidden)


@pytest.mark.zero3(world_size=2)
def test_compiled_frame_that_is_given_a_released_weight(job):
    def loss(model, step, rank):
        return model(tiny.noise(2, 8, seed=step + rank)).square().mean()

    job.configure(zero={"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 80})
    plain, model = job.module_pair(lambda: nn.Sequential(Peeking(), Peeking()))
    model.compile(backend="aot_eager")
    job.train_plain(plain, loss=loss)
    job.train(job.engine(model), loss=loss)
    same(weights(model), weights(plain))
