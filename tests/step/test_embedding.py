import random

import deepspeed
import pytest
import tiny
import torch
from harness import gathered_names, same, transfers, whole
from torch import nn

import ds_peft_patch
from ds_peft_patch.weights import gather, rows
from ds_peft_patch.weights.finding import weight_of


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Direct(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] + self.weight.shape[1]


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("settings", [{}, {"bf16": True, "offload": True}])
def test_lookup(job, settings):
    job.configure(**settings)
    for cls in (nn.Embedding, Scaled, Direct):
        plain, model = job.module_pair(lambda cls=cls: cls(53, 7, padding_idx=-2))
        for count in (4 * job.rank, 53 - job.rank):
            ids = torch.arange(53, device=tiny.device()).flip(0)[:count].view(1, -1)
            same(model(ids), plain(ids), 0)
        assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_few_ids_move_rows_and_many_move_the_table(job):
    _, model = job.module_pair(lambda: nn.Embedding(200, 4))
    with transfers() as moved:
        model(tiny.ids(length=5))
        assert not moved
        model(torch.arange(200, device=tiny.device()))
        assert moved == [model.weight.ds_id]


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.zero3(world_size=n)) for n in (1, 2, 3, 4)])
def test_row_exchange_equals_gathering_the_table(job, ranks, monkeypatch):
    monkeypatch.setattr(rows, "are_few", lambda *_: True)
    shared, own = random.Random(ranks), random.Random(job.rank)
    for _ in range(25):
        length, width = shared.choice([1, 2, 3, 17, 40]), shared.choice([1, 2, 5, 16])
        job.configure(bf16=shared.random() < 0.5)
        table = weight_of(job.module_pair(lambda size=(length, width): nn.Embedding(*size))[1].weight)
        ids = torch.tensor(sorted(own.sample(range(length), own.randint(0, length))), dtype=torch.long)
        same(rows.lookup(table, ids), gather.fetch([table], "testing")[0][ids], 0)


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("with_engine", [False, True])
def test_max_norm_changes_the_table(job, with_engine):
    plain, model = job.module_pair(lambda: nn.Embedding(89, 7, max_norm=1.0))
    run = job.engine(model) if with_engine else model
    outputs = [plain(tiny.ids(rank=rank)) for rank in range(job.world)]
    same(run(tiny.ids(rank=job.rank)), outputs[job.rank], 1e-6)
    same(whole(model.weight), plain.weight, 1e-6)


@pytest.mark.zero3(world_size=2)
def test_id_out_of_range_on_one_rank(job):
    plain, model = job.module_pair(lambda: nn.Embedding(89, 7))
    if job.rank == 1:
        for bad in (89, -1):
            with pytest.raises(IndexError, match="index out of range in self"):
                model(torch.tensor([bad], device=tiny.device()))
    else:
        same(model(tiny.ids()), plain(tiny.ids()), 0)
    torch.distributed.barrier()


@pytest.mark.zero3(world_size=2)
def test_gradient_for_a_table_without_engine_is_refused(job):
    _, model = job.module_pair(lambda: nn.Embedding(89, 7))
    with pytest.raises(ds_peft_patch.UnsupportedError, match="no DeepSpeed engine will reduce"):
        model(tiny.ids()).sum().backward()


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize(("freeze", "source_trains"), [(True, True), (False, True), (False, False)])
def test_from_pretrained(job, freeze, source_trains):
    def rebuild(model):
        head = model.lm_head.weight.requires_grad_(source_trains)
        model.model.embed_tokens = nn.Embedding.from_pretrained(head, freeze=freeze, padding_idx=0)
        assert model.model.embed_tokens.weight.requires_grad != freeze
        assert head.requires_grad == source_trains
        return model

    plain, model = map(rebuild, job.pair())
    table = model.model.embed_tokens
    assert (table.num_embeddings, table.embedding_dim, gathered_names(table)) == (89, 32, [])
    job.train_plain(plain)
    job.train(job.engine(model))
    same(whole(table.weight), plain.model.embed_tokens.weight)
    same(whole(model.lm_head.weight), plain.lm_head.weight)


@pytest.mark.zero3(world_size=2)
def test_from_pretrained_inside_init_and_inside_a_gather(job):
    plain, model = job.module_pair(lambda: nn.Embedding(89, 7))
    with deepspeed.zero.Init(config_dict_or_path=job.config):
        rebuilt = nn.Embedding.from_pretrained(model.weight.data)
    same(rebuilt(tiny.ids()), plain(tiny.ids()), 0)
    with deepspeed.zero.GatheredParameters(model.weight):
        ordinary = nn.Embedding.from_pretrained(model.weight)
    same(ordinary.weight, plain.weight, 0)
