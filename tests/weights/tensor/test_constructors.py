"""torch's own constructors and reparametrizations, which reach into children that zero.Init has already partitioned."""

import deepspeed
import pytest
import tiny
import torch
from harness import same, weights
from torch import nn
from torch.nn.utils import parametrizations

WAYS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "weight_norm by hook": nn.utils.weight_norm,
    "spectral_norm by hook": nn.utils.spectral_norm,
}


class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.second = WAYS[way](nn.Linear(5, 5)), WAYS[way](nn.Linear(5, 5))

    def forward(self, x):
        return self.second(self.first(x).tanh())


def loss(model, step, rank):
    x = torch.randn(2, 5, generator=torch.Generator().manual_seed(7 * step + rank))
    return (model(x.to(tiny.device())) - 1).square().mean()


def built(job, build):
    torch.manual_seed(0)
    plain = build().to(tiny.device()).eval()  # In training, spectral_norm would iterate once for each batch.
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        return plain, build().eval()


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("way", WAYS)
def test_reparametrized_layers_load_run_and_train(job, way):
    plain, model = built(job, lambda: Net(way))
    model.load_state_dict(plain.state_dict())
    with torch.no_grad():
        same(loss(model, 0, job.rank), loss(plain, 0, job.rank))
    job.train_plain(plain, loss)
    job.train(job.engine(model), loss)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_attention_zeroes_the_bias_of_its_child(job):
    _, model = built(job, lambda: nn.MultiheadAttention(6, 2))
    assert not weights(model)["out_proj.bias"].any()
