import random
import time

import deepspeed
import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_peft_patch
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.ranks.transport import Transport


class Towers(nn.Module):
    """Known to no registry. The towers have one size, so mixing up their shards raises nothing."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(5))
        self.towers[3].requires_grad_(False)

    def forward(self, x, route, reentrant=None):
        for index in route:
            tower = self.towers[index]
            x = tower(x) if reentrant is None else checkpoint(tower, x.requires_grad_(), use_reentrant=reentrant)
        return x.float().square().mean()


@pytest.mark.versions
@pytest.mark.parametrize("seed", [pytest.param(s, marks=pytest.mark.zero3(world_size=2 + s % 3)) for s in range(9)])
def test_random_call_patterns_train_as_one_process(job, seed):
    draw = random.Random(seed)
    zero = {"reduce_bucket_size": draw.choice([1, 100, 10**5]), "stage3_prefetch_bucket_size": draw.choice([0, 120])}
    zero |= {"stage3_max_reuse_distance": draw.choice([0, 10**9]), "overlap_comm": draw.random() < 0.5}
    job.configure(
        threshold=draw.choice([0, 10]),
        bf16=seed % 4 == 3,
        offload=seed % 2 == 1,
        zero=zero,
        gradient_accumulation_steps=draw.choice([1, 2, 3]),
        gradient_clipping=draw.choice([0.0, 0.05]),
    )
    usual = [draw.choices(range(5), k=3) for _ in range(job.world)]
    routes = [
        usual if 2 < step < 7 else [draw.choices(range(5), k=draw.randint(0, 4)) for _ in usual] for step in range(30)
    ]
    reentrant = [None, True, False][seed // 3]

    def loss(model, step, rank):
        return model(tiny.noise(2, 7, seed=9 * step + rank).to(job.dtype), routes[step][rank], reentrant)

    plain, model = job.module_pair(Towers)
    job.train_plain(plain, loss, steps=8)
    job.train(job.engine(model), loss, steps=8)
    job.same_weights(model, plain)


MEDIA = [("i", "iv", ""), ("v", "i", "i"), ("", "", ""), ("iv", "iv", "iv"), ("iv", "iv", "iv"), ("", "v", "i")]


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize(
    ("build", "batch", "targets", "checkpointing"),
    [
        pytest.param(tiny.video_llava, tiny.video_llava_batch, None, False, id="Video-LLaVA, all weights"),
        pytest.param(tiny.qwen2_vl, tiny.qwen2_vl_batch, ["qkv"], False, id="Qwen2-VL, LoRA on the tower only"),
        pytest.param(tiny.qwen2_vl, tiny.qwen2_vl_batch, None, True, id="Qwen2-VL, checkpointing"),
    ],
)
def test_mixed_media(job, build, batch, targets, checkpointing):
    def loss(model, step, rank):
        return model(**batch(MEDIA[step][rank], step, rank), use_cache=False).loss

    plain, model = ((tiny.lora(model, targets) if targets else model).train() for model in job.pair(build))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    job.train_plain(plain, loss, len(MEDIA), lr=0.02)
    job.train(job.engine(model, lr=0.02), loss, len(MEDIA))
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_mixture_of_experts(job):
    def loss(model, step, rank):
        return model(input_ids=tiny.ids(step, rank, 3), labels=tiny.ids(step, rank, 3)).loss

    plain, model = job.pair(tiny.mixtral)
    job.train_plain(plain, loss, 4, lr=0.02)
    job.train(job.engine(model, lr=0.02), loss, 4)
    job.same_weights(model, plain)


@pytest.mark.gpu
@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_uneven_evaluation_between_steps(job, lockstep, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", lockstep)
    plain, model, engine = job.trained()
    with torch.no_grad():
        for step in range(1 + 2 * job.rank):
            same(tiny.lm_loss(engine, step, job.rank), tiny.lm_loss(plain, step, job.rank))
    dist.all_reduce(tiny.noise(1))
    job.train_plain(plain)
    job.train(engine)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("setting", ["auto", "0"])
def test_gathers_need_no_round_when_lockstep_is_off(job, setting, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", setting)
    model = job.configure(zero={"stage3_max_reuse_distance": 0}).pair()[1]
    engine, kinds, exchange = job.engine(model), set(), Transport.exchange
    monkeypatch.setattr(Transport, "exchange", lambda *args: kinds.add(args[1].kind) or exchange(*args))
    job.train(engine, lambda model, step, _: tiny.lm_loss(model, step, 0))
    assert (Kind.READ in kinds) == (setting == "auto")


@pytest.mark.zero3(world_size=4)
def test_stands_down_for_a_second_copy_of_the_weights(job):
    plain, model = job.configure(zero={"zero_hpz_partition_size": 2}).module_pair(Towers)
    with pytest.warns(ds_peft_patch.PatchWarning, match="lockstep is off, because ZeRO"):
        engine = job.engine(model)
    engine(tiny.noise(2, 7), [0, 3])
    state = {key: value + 0.1 for key, value in plain.state_dict().items()}
    for each in (plain, model):
        each.load_state_dict(state)
    engine.empty_partition_cache()
    same(engine(tiny.noise(2, 7), [0, 3]), plain(tiny.noise(2, 7), [0, 3]))


@pytest.mark.zero3(world_size=3)
def test_other_groups_async_calls_and_sends_pass_through(job):
    pair = dist.new_group([0, 1])
    plain, model = job.module_pair(Towers)

    def loss(each, step, rank):
        if each is not plain:
            value = torch.ones(1, device=tiny.device())
            dist.all_reduce(value, async_op=True).wait()
            if rank < 2:
                dist.all_reduce(value, group=pair)
                dist.send(value, 1) if rank == 0 else dist.recv(value, 0)
            assert value.item() == (6 if rank < 2 else 3)
        return each(tiny.noise(2, 7, seed=rank), [rank, 4])

    job.train_plain(plain, loss)
    job.train(job.engine(model), loss)
    time.sleep(0.6 * (job.rank == 0))  # After its sends, a slow rank must not look like one in another collective.
    model.load_state_dict(model.state_dict() | {"towers.3.0.bias": plain.towers[3][0].bias})
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_slow_rank_is_no_error(job, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", "1")
    plain, model, engine = job.trained()
    time.sleep(4 * job.rank)
    same(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(plain))
    job.train_plain(plain)
    job.train(engine)
    time.sleep(1 - job.rank)
    job.same_weights(model.merge_and_unload(), plain.merge_and_unload())


@pytest.mark.zero3(world_size=2)
def test_inference_engine(job):
    plain, model = job.module_pair(Towers)
    engine = deepspeed.initialize(model=model, config=job.config)[0]
    with torch.no_grad():
        same(engine(tiny.noise(2, 7), [job.rank]), plain(tiny.noise(2, 7), [job.rank]))
    dist.barrier()
