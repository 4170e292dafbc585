"""A device that runs out of memory, and models that leave it."""

import contextlib
import copy
import functools
import gc
import os
import sys
import threading

import accelerate
import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import await_file, gathered_names, same
from torch import nn

import ds_peft_patch
from ds_peft_patch.weights import pieces, transfer

standin = sys.modules.get("standin") or pytest.skip("sets the stand-in's capacity", allow_module_level=True)
BUDGET = {"stage3_max_live_parameters": 20_000, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 3000}


def in_use():
    gc.collect()
    return torch.accelerator.memory_allocated()


def with_less_memory(run, steps=24, starved=True):
    """Run it with room for less and less of its peak. Yields whether it ran out, after which there is room again."""
    before = in_use()
    with standin.measure() as usage:
        run()
    yield False
    peak = torch.tensor(usage.peak - before, device=tiny.device())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    failures = []
    for room in range(int(peak), -1, -int(peak) // steps):
        try:
            with standin.capacity(in_use() + room) if starved else contextlib.nullcontext():
                run()
            failures.append(False)
        except torch.OutOfMemoryError:
            failures.append(True)
        yield failures[-1]
    assert sum(failures) >= steps // 2 or not starved


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("starved", [(0, 1), (1,)])
@pytest.mark.parametrize("head", ["whole", "in pieces"])
def test_model_without_an_engine_goes_on(job, starved, head, monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST", 1000 if head == "in pieces" else pieces.SMALLEST)
    plain, model = (each.requires_grad_(False) for each in job.configure(zero=BUDGET).pair())

    def run(model=model):
        x = model.model.embed_tokens(tiny.ids(0, job.rank)).requires_grad_()
        model(inputs_embeds=x).logits.square().mean().backward()
        return x.grad

    want = run(plain)
    for _ in with_less_memory(run, starved=job.rank in starved):
        assert not gathered_names(model)
        same(run(), want)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("lockstep", ["0", "1"])
@pytest.mark.parametrize("fetch", ["blocks", "DeepSpeed's", "offloaded", "blocks, by loss.backward()"])
def test_training_goes_on(job, lockstep, fetch):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = lockstep
    zero = BUDGET | {"reduce_bucket_size": 2000} | ({"stage3_max_live_parameters": 4000} if fetch[0] == "D" else {})
    plain, model = job.configure(threshold=40, offload=fetch == "offloaded", zero=zero).pair()
    engine = job.engine(model, lr=0.002)

    def loss(model, *_):
        return tiny.lm_loss(model, 0, 0)

    def run():
        (torch.Tensor.backward if "backward" in fetch else engine.backward)(loss(engine))

    for failed in with_less_memory(run):
        if failed:
            run()
        engine.step()
        job.train_plain(plain, loss, 1, lr=0.002)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_evaluation_goes_on_and_one_rank_may_then_read(job, lockstep):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = lockstep
    plain, model, engine = job.configure(zero=BUDGET).trained()
    with torch.no_grad():
        for _ in with_less_memory(lambda: engine(tiny.ids())):
            if job.rank == 0:
                same(model.lm_head.weight.clone(), plain.lm_head.weight)
            dist.barrier()
            same(engine(tiny.ids()).logits, plain(tiny.ids()).logits)


@pytest.mark.zero3(world_size=2)
def test_part_of_an_engines_model_goes_on(job):
    plain, model, _ = job.configure(zero=BUDGET).trained()
    x = tiny.noise(1, 32)
    with torch.no_grad():
        for _ in with_less_memory(lambda: model.lm_head(x)):
            same(model.lm_head(x), plain.lm_head(x))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("trains", [False, True])
def test_engine_that_runs_out_on_one_rank_alone_stops(job, trains):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = "0"
    _, model, engine = job.configure(zero=BUDGET).trained()

    def starve(*_):
        with standin.capacity(0):
            tiny.noise(1)

    with torch.set_grad_enabled(trains):
        if job.rank == 0:
            with model.get_decoder().layers[0].register_forward_hook(starve), pytest.raises(torch.OutOfMemoryError):
                engine(tiny.ids())
            with pytest.raises(ds_peft_patch.RankMismatchError):
                engine(tiny.ids())
            (job.folder / "stopped").touch()
        else:  # It waits in a gather for good.
            threading.Thread(target=torch.set_grad_enabled(trains)(engine), args=[tiny.ids()], daemon=True).start()
            await_file(job.folder / "stopped")


READS = {
    "state dict": ds_peft_patch.full_state_dict,
    "operation": lambda model: {name: param.data * 1 for name, param in model.named_parameters()},
    "gathered": lambda model: copied_in(ds_peft_patch.gathered(model), model),
    "GatheredParameters": lambda model: copied_in(deepspeed.zero.GatheredParameters(list(model.parameters())), model),
}


def copied_in(context, model):
    with context:
        return {name: param.detach().cpu() for name, param in model.named_parameters()}


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("read", READS)
def test_read_goes_on(job, read):
    plain, model = job.pair()
    for _ in with_less_memory(lambda: READS[read](model), steps=12):
        assert not gathered_names(model)
        same(READS[read](model), plain.state_dict(), 0)


@pytest.mark.zero3(world_size=2)
def test_rank_with_a_full_device_serves_through_the_host(job):
    plain, model = job.pair()
    with standin.capacity(0) if job.rank else contextlib.nullcontext():
        if job.rank == 0:
            same(model.lm_head.weight.clone(), plain.lm_head.weight, 0)
        transfer.channel_of(model.lm_head.weight._zero_patch).write("waiting", "wait")


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("new_engine", [False, True])
def test_accelerate_finds_the_batch_size(job, new_engine):
    plain, model = map(tiny.lora, job.configure(zero={"reduce_bucket_size": 1000}).pair())
    engines = [job.engine(model)]

    def loss(model, *_, batch_size=1):
        return model(**dict.fromkeys(["input_ids", "labels"], tiny.ids(length=40).expand(batch_size, -1))).loss

    @accelerate.find_executable_batch_size(starting_batch_size=16)
    def train(batch_size):
        if new_engine:
            engines.pop().destroy()
            engines.append(job.engine(model))
        job.train(engines[0], functools.partial(loss, batch_size=batch_size))
        return batch_size

    job.train_plain(plain, loss)
    with standin.capacity(in_use() + 2_000_000):
        assert train() < 12
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("movers", [(0, 1), (1,)])
@pytest.mark.parametrize("head", ["whole", "in pieces"])
def test_model_gives_up_the_device_and_comes_back(job, movers, head, monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST", 1000 if head == "in pieces" else pieces.SMALLEST)
    plain, model = (each.requires_grad_(False) for each in job.pair())
    want, before = plain(tiny.ids()).logits.cpu(), in_use()
    size = sum(tensor.nbytes for tensor in (*model.buffers(), *(param.ds_tensor for param in model.parameters())))
    if job.rank in movers:
        model.to("cpu")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        pass
    twin = copy.deepcopy(model)
    for each in (model, twin):
        logits = each(tiny.ids().to(each.device)).logits
        assert logits.is_cpu == each.lm_head.weight.clone().is_cpu == (job.rank in movers)
        same(logits, want)
    assert job.rank not in movers or in_use() == before - size
    for each in (model, twin):
        each.to(tiny.device())
        assert not any(param.ds_tensor.is_cpu for param in each.parameters())
        same(each(tiny.ids()).logits, want)


@pytest.mark.zero3(world_size=2)
def test_offloaded_shards_stay_on_the_host(job):
    _, model = job.configure(offload=True).pair()
    assert all(param.ds_tensor.is_pinned() for param in model.cpu().to(tiny.device()).parameters())


@pytest.mark.zero3(world_size=2)
def test_engine_takes_a_model_back_from_the_host(job):
    def loss(model, step, rank):
        return model(tiny.noise(2, 5, seed=9 * step + rank)).square().mean()

    plain, model = job.module_pair(lambda: nn.Linear(5, 5))
    job.train_plain(plain, loss)
    job.train(job.engine(model.cpu()), loss)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("share", [0.15, 0.5, 0.9, 1])
def test_step_stays_within_the_budget_and_waits_no_more_than_stock(job, share):
    def start(elements):
        zero = {"stage3_max_live_parameters": elements, "stage3_max_reuse_distance": elements}
        model = tiny.lora(job.configure(zero=zero | {"reduce_bucket_size": 10**4}).partition(build()))
        return job.engine(model)

    def build():
        return tiny.llama(hidden_size=256, intermediate_size=512, num_hidden_layers=16).to(tiny.device())

    def loss(model, *_):
        return model(**dict.fromkeys(["input_ids", "labels"], tiny.ids(length=2))).loss

    plain = tiny.lora(build())
    before, limit = in_use(), int(share * sum(param.numel() for param in plain.parameters()))
    with standin.measure() as bare:
        loss(plain).backward()
    activations = bare.peak - before
    engine = start(limit)
    before = in_use()
    with standin.measure() as usage:
        job.train(engine, loss, 4)
    assert 2 * limit < usage.peak - before - activations <= 4 * limit + 1000
    with standin.measure() as usage:
        job.train(engine, loss, 1)
    engine.destroy()
    assert in_use() <= before
    with ds_peft_patch.disabled():
        job.train(engine := start(limit), loss, 3)
        with standin.measure() as stock:
            job.train(engine, loss, 1)
    assert usage.syncs.total() <= stock.syncs.total(), usage.syncs
    assert not [place for place in usage.syncs if "ds_peft_patch" in place]
