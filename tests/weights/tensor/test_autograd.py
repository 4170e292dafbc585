import gc
import os

import pytest
import tiny
import torch
import torch.nn.functional as F
from harness import gathered_names, same, transfers
from torch import nn

import ds_peft_patch


class Fused(torch.autograd.Function):
    """Is handed a weight, and makes its gradient itself."""

    @staticmethod
    def forward(ctx, hidden, weight):
        assert type(weight) in (torch.Tensor, nn.Parameter)  # as a kernel needs it
        ctx.save_for_backward(hidden, weight)
        return (hidden @ weight.T).sum()

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        return grad * weight.sum(0).expand_as(hidden), grad * hidden.sum(0).expand_as(weight)


def mixed_loss(runner, step, rank):
    model = getattr(runner, "module", runner)
    early = sum(param.square().sum() for param in model.parameters())  # Its gradients come last.
    hidden = runner(input_ids=tiny.ids(step, rank), output_hidden_states=True).hidden_states[-1][0]
    head, labels = model.lm_head.weight, tiny.ids(step, rank)[0]
    chunked = sum(F.cross_entropy(h @ head.T, y) for h, y in zip(hidden.chunk(3), labels.chunk(3), strict=True))
    return chunked + 0.01 * (early + Fused.apply(hidden, head) + model.model.norm.weight[3:].norm())


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize(
    ("lockstep", "settings"),
    [
        ("0", {}),
        ("0", {"threshold": 200, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5}),
        ("0", {"offload": True, "zero": {"reduce_bucket_size": 500}}),
        ("1", {"gradient_accumulation_steps": 2, "zero": {"reduce_bucket_size": 500}}),
    ],
)
def test_penalty_chunked_and_fused_losses_train_as_one_process(job, lockstep, settings):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = lockstep
    plain, model = job.configure(**settings).pair()
    job.train_plain(plain, mixed_loss, lr=0.02)
    job.train(job.engine(model, lr=0.02), mixed_loss)
    job.same_weights(model, plain)
    assert "threshold" in settings or not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_penalty_on_one_rank_is_reduced_in_lockstep(job):
    def loss(runner, step, rank):
        head = getattr(runner, "module", runner).lm_head.weight
        return tiny.lm_loss(runner, step, rank) + (head.square().sum() if rank else 0)

    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = "1"
    plain, model = job.pair()
    job.train_plain(plain, loss)
    job.train(job.engine(model), loss)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_chunks_share_one_gather_which_goes_with_the_graph(job):
    _, model = job.pair()
    head, hidden = model.lm_head.weight.requires_grad_(False), tiny.noise(6, 32).requires_grad_()
    gc.disable()
    with transfers() as moved:
        for _ in range(2):
            total = sum(F.linear(chunk, head).sum() for chunk in hidden.chunk(3))
            total.backward()
    assert moved == [head.ds_id] * 2


@pytest.mark.zero3(world_size=2)
def test_gradient_that_nothing_would_reduce_is_refused(job):
    plain, model = job.module_pair(lambda: nn.Linear(5, 3))
    with pytest.raises(ds_peft_patch.UnsupportedError, match="no DeepSpeed engine will reduce"):
        model.weight.sum().backward()
    leaves = [each.weight.detach().requires_grad_() for each in (plain, model)]
    for leaf in leaves:
        leaf[1:].square().sum().backward()
    same(leaves[1].grad, leaves[0].grad)
    with pytest.raises(ds_peft_patch.UnsupportedError, match="with no engine"):
        torch.autograd.grad(model.weight.sum(), model.weight, allow_unused=True)


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(89, 5), nn.Linear(5, 5)

    def forward(self, ids):
        hidden = self.head(self.table(ids).to(next(self.parameters()).dtype))
        return (hidden * self.head.bias).square().mean()


@pytest.mark.zero3(world_size=2)
def test_compiled_engine_and_compiled_function(job):
    plain, model = job.configure(threshold=10).module_pair(Reaching)
    engine = job.engine(model)
    engine.compile(backend="eager")
    for each, train in ((plain, job.train_plain), (engine, job.train)):
        train(each, lambda runner, step, rank: runner(tiny.ids(step, rank)))
    scaled = torch.compile(lambda weight: weight * len(weight), backend="eager")
    same(scaled(model.table.weight), scaled(plain.table.weight))
