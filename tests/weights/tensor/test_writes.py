import copy
import gc
import pickle
import warnings
from unittest import mock

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
import transformers as tf
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.utils import safe_get_full_fp32_param
from diffusers.training_utils import EMAModel
from harness import gathered_names, same, transfers, weights, whole
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing._internal.two_tensor import TwoTensor

import ds_peft_patch
from ds_peft_patch.weights.tensor import export


def two_layers():
    return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))


def loss(model, step, rank):
    return model(tiny.noise(2, 5, seed=3 * step + rank).to(next(model.parameters()).dtype)).square().mean()


def swap(a, b):
    a.data, b.data = b.data, a.data


def borrow(a, b):
    backup = a.data
    a.data = b.data.clone()
    b.data = backup


def average_over_ranks(a, _):
    dist.all_reduce(a.data)
    a.data /= dist.get_world_size()


WRITES = [
    lambda a, b: nn.init.orthogonal_(a.data.float()),
    lambda a, b: nn.init.kaiming_uniform_(a),
    lambda a, b: nn.init.normal_(a[1]),
    lambda a, b: a.data.T[1:3].mul_(2).add_(b.data[:2]),
    lambda a, b: a.data.__setitem__([0, 3], b.data.mean(0)),
    lambda a, b: a.data[torch.tensor(2)].zero_(),
    lambda a, b: torch.add(a.data, b.data, out=a.data),
    lambda a, b: torch.relu_(b.data),
    lambda a, b: a.data.lerp_(b.data, 0.25),
    swap,
    borrow,
    average_over_ranks,
]


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("settings", [{}, {"threshold": 1000, "bf16": True}, {"bf16": True, "offload": True}])
def test_each_write_reaches_shard_copy_and_master(job, settings):
    plain, model = job.configure(**settings).module_pair(two_layers)
    engine = job.engine(model, lr=0.0)
    for index, write in enumerate(WRITES):
        job.train(engine, loss, steps=1)
        for each in (plain, model):
            torch.manual_seed(index)
            write(each[0].weight, each[1].weight)
        job.same(loss(engine, 0, 0), loss(plain, 0, 0))
        job.train(engine, loss, steps=1)
        job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_clamp_leaves_the_master_its_precision_where_nothing_changes(job):
    _, model = job.configure(bf16=True).module_pair(two_layers)
    job.train(job.engine(model), loss)
    before = safe_get_full_fp32_param(model[0].weight).clone()
    model[0].weight.data.clamp_(max=0.125)
    same(safe_get_full_fp32_param(model[0].weight), before.where(before.bfloat16() <= 0.125, 0.125), 0)


@pytest.mark.zero3(world_size=2)
def test_lone_write_is_refused_whole_and_differing_ones_take_the_first_ranks(job):
    plain, model = job.configure(threshold=10).module_pair(two_layers)
    job.train(job.engine(model, lr=0.0), loss)

    def in_a_read_only_gather(param):
        with GatheredParameters(param):
            param.data.zero_()

    if job.rank == 1:
        for write in (nn.init.zeros_, nn.init.normal_, lambda p: p.data[0].zero_()):
            for param in model[0].parameters():
                with pytest.raises(ds_peft_patch.RankMismatchError, match="make this call on every rank"):
                    write(param)
        for param in model[0].parameters():
            with warnings.catch_warnings(record=True):
                in_a_read_only_gather(param)
        same(model.state_dict(), plain.state_dict(), 0)
    dist.barrier()
    same(weights(model), weights(plain), 0)
    model[0].weight.data.fill_(job.rank + 1)
    model[1].weight.data.copy_(tiny.noise(5, 5, seed=job.rank))
    same([whole(layer.weight) for layer in model], [torch.ones(5, 5), tiny.noise(5, 5)], 0)


@pytest.mark.zero3(world_size=2)
def test_what_cannot_be_stored_is_refused(job):
    plain, model = job.module_pair(two_layers)
    param, _ = model[0].weight, job.engine(model)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        param.mul_(2)
    with pytest.raises(ds_peft_patch.UnsupportedError, match="Assign a new"):
        param.data = torch.ones(6, 5)
    with pytest.raises(ds_peft_patch.UnsupportedError, match="change the shape"):
        param.data.t_()
    same(weights(model), weights(plain), 0)


@pytest.mark.zero3(world_size=2)
def test_data_of_another_dtype_casts_and_leaves_earlier_views_alone(job):
    pair = job.module_pair(two_layers)
    states = [each.state_dict() for each in pair]
    for param in [param for each in pair for param in each.parameters()]:
        param.data = param.data.to(torch.bfloat16) * 2
    same(*map(weights, pair), 0)
    same(*states, 0)
    assert not gathered_names(pair[1])


@pytest.mark.zero3(world_size=3)
def test_data_of_another_shape_is_partitioned_anew(job):
    plain, model = job.pair(tie_word_embeddings=True)
    for each in (plain, model):
        torch.manual_seed(0)
        each.resize_token_embeddings(95, mean_resizing=False)
    assert not gathered_names(model)
    job.train_plain(plain)
    job.train(job.engine(model))
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=3)
def test_writes_in_and_beside_deepspeeds_own_gathers(job):
    plain, model = job.configure(bf16=True).module_pair(two_layers)
    engine = job.engine(model, lr=0.0)
    with GatheredParameters(list(model[0].parameters())):
        model[0].weight.data[0] = 1
    with GatheredParameters(model[0].bias, modifier_rank=0):
        if job.rank == 0:  # as transformers initializes a module that sets its children's weights
            nn.init.ones_(model[0].bias)
            nn.init.constant_(model[1].weight, 0.25)
            model[1].weight.data[0].neg_()
    model[1].bias.all_gather()
    if job.rank == 0:
        model[1].bias.data.fill_(2)
    dist.broadcast(model[1].bias.data, 0)
    model[1].bias.partition(has_been_updated=True)
    plain[0].weight.data[0], plain[0].bias.data[:], plain[1].weight.data[:], plain[1].bias.data[:] = 1, 1, 0.25, 2
    plain[1].weight.data[0].neg_()
    assert not gathered_names(model)
    job.train(engine, loss)
    same(weights(model), weights(plain), 0)


class SelfNormalizing(nn.Linear):
    def forward(self, x):
        self.weight.data = nn.functional.normalize(self.weight.data) * 0.9 + self.weight.data * 0.1
        self.bias.data[:2].mul_(0.5)
        with torch.no_grad():
            self.bias.add_(0.1)
        return super().forward(x)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("threshold", [0, 1000, None])
def test_forward_that_changes_its_own_weights(job, threshold):
    plain, model = job.configure(threshold or 0).module_pair(lambda: nn.Sequential(SelfNormalizing(5, 5)))
    runner = model.requires_grad_(False) if threshold is None else job.engine(model, lr=0.0)
    for step in range(3):
        same(got := loss(runner, step, job.rank), loss(plain, step, job.rank))
        if threshold is not None:
            runner.backward(got)
            runner.step()
        same(weights(model), weights(plain))


@pytest.mark.zero3(world_size=3)
def test_elementwise_work_moves_no_weight(job):
    plain, model, _ = job.trained()
    averages = [copy.deepcopy(each).requires_grad_(False) for each in (plain, model)]
    with transfers() as moved, torch.no_grad():
        for average, each in zip(averages, (plain, model), strict=True):
            for slow, fast in zip(average.parameters(), each.parameters(), strict=True):
                slow.data.mul_(0.3).add_(fast.data, alpha=0.2).clamp_(-0.1, torch.tensor(0.1).item())
                slow -= torch.ones_like(slow)
            torch._foreach_lerp_(list(average.parameters()), list(each.parameters()), 0.5)
            each.load_state_dict(average.state_dict())
    assert not moved
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_moving_averages_of_diffusers_and_torch(job):
    pair = job.module_pair(two_layers)
    engine, results = job.engine(pair[1]), []
    for each, train in zip(pair, (job.train_plain, lambda _, *rest: job.train(engine, *rest)), strict=True):
        emas = [EMAModel(each.parameters(), decay=0.5, foreach=foreach) for foreach in (False, True)]
        averages = [AveragedModel(each), AveragedModel(each, multi_avg_fn=get_ema_multi_avg_fn(0.5))]
        for _ in range(3):
            train(each, loss, 1)
            with job.zero3():
                for ema in emas:
                    ema.step(each.parameters())
            for average in averages:
                average.update_parameters(each)
        results.append([loss(average, 9, 0).detach() for average in averages])
        for ema in emas:
            ema.store(each.parameters())
            ema.copy_to(each.parameters())
            results[-1].append(weights(each))
            ema.restore(each.parameters())
    same(*results)
    job.same_weights(*pair[::-1])


@pytest.mark.zero3(world_size=2)
def test_transformers_initializes_a_new_model(job):
    config = tiny.gpt2().config
    with job.zero3():
        model = tf.AutoModelForCausalLM.from_config(config)
    assert all(hasattr(param, "ds_id") for param in model.parameters())
    spreads = {name: float(value.std()) for name, value in weights(model).items()}
    assert spreads["transformer.h.0.attn.c_proj.weight"] == pytest.approx(0.01, rel=0.2)  # set by its parent
    assert spreads["transformer.h.0.attn.c_attn.weight"] == pytest.approx(0.02, rel=0.2)
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        model = tf.BertModel(tf.BertConfig(vocab_size=89, **tiny.VISION))
    table = whole(model.embeddings.word_embeddings.weight).float()
    assert not table[0].any()
    assert float(table.std()) == pytest.approx(0.02, rel=0.2)


@pytest.mark.zero3(world_size=2)
def test_write_after_one_rank_has_collected_a_parameter_that_shared_the_shard(job):
    gc.disable()
    _, layer = job.module_pair(lambda: nn.Linear(5, 3))
    layer.weight = nn.Parameter(layer.weight.data)
    if job.rank == 0:
        gc.collect()
    layer.weight.data.fill_(2)
    same(whole(layer.weight), torch.full((3, 5), 2.0))


@pytest.mark.zero3(world_size=2)
def test_new_shape_ends_the_sharing_of_a_shard(job):
    _, layer = job.module_pair(lambda: nn.Linear(5, 3))
    other = nn.Parameter(layer.weight.data)
    layer.weight.data = torch.ones(4, 5, device=tiny.device())
    other.data.fill_(2)
    same([whole(layer.weight), whole(other)], [torch.ones(4, 5), torch.full((3, 5), 2.0)])


@pytest.mark.zero3(world_size=2)
def test_only_a_partitioned_weight_is_refused_as_an_ordinary_tensors_data(job):
    _, layer = job.module_pair(lambda: nn.Linear(5, 3))
    tensor, pair = tiny.noise(2), TwoTensor(tiny.noise(2), tiny.noise(2))
    for value in (layer.weight.data, layer.weight.detach()[0], layer.state_dict()["bias"]):
        with pytest.raises(ds_peft_patch.UnsupportedError, match="clone"):
            tensor.data = value
    same(tensor, tiny.noise(2), 0)
    pair.data = TwoTensor(tiny.noise(3), tiny.noise(3))
    assert pair.shape == (3,)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("change", ["a write", "a step"])
def test_copy_that_is_still_alive_is_not_reused_after_a_change(job, change):
    def loss(model, step, rank):
        return model(tiny.noise(2, 5, seed=rank)).square().mean()

    plain, model = job.module_pair(two_layers)
    engine, weight, x = job.engine(model), model[0].weight, tiny.noise(2, 5).requires_grad_()
    kept = [x @ weight.detach(), export.on_cpu(weight)]  # The graph holds a copy, as a pickler holds the other.
    with transfers() as moved:
        same([x @ weight.detach(), pickle.loads(pickle.dumps(weight))], kept, 0)
    assert not moved
    if change == "a step":
        job.train(engine, loss)
        job.train_plain(plain, loss)
    else:
        for each in (plain, model):
            each[0].weight.data.mul_(2)
    same([x @ weight.detach(), pickle.loads(pickle.dumps(weight))], [x @ plain[0].weight, plain[0].weight])


def as_cudnn_flattens(weights, *_):
    if torch.overrides.has_torch_function(weights):
        return torch.overrides.handle_torch_function(as_cudnn_flattens, weights, weights)
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view(weight.shape))
    return flat


@pytest.mark.zero3(world_size=2)
def test_weights_that_are_pointed_at_other_memory(job):
    plain, model = job.module_pair(lambda: nn.GRU(3, 4).requires_grad_(False))
    if job.rank == 0:  # The values stay, so this is no write.
        same(as_cudnn_flattens(model._flat_weights), as_cudnn_flattens(plain._flat_weights), 0)
    dist.barrier()
    for each in (plain, model):
        each.bias_hh_l0.set_(tiny.noise(12))
    same(weights(model), weights(plain), 0)
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_recurrent_layer_on_a_gpu_gathers_nothing_to_flatten_itself(job):
    plain, model = job.module_pair(lambda: nn.GRU(3, 4))
    with (
        mock.patch.object(nn.Parameter, "is_cuda", True, create=True),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", return_value=True),
        mock.patch.object(torch.cuda, "device_of", side_effect=LookupError("as far as cuDNN")),
        transfers() as moved,
    ):
        model.flatten_parameters()
        with pytest.raises(LookupError):
            plain.flatten_parameters()
    assert not moved
