"""Streams, pinned memory and threads. The stand-in reports each race as a hazard, which fails the test."""

import concurrent.futures
import signal
from unittest import mock

import deepspeed
import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import await_file, same
from step.test_caught_errors import failing_backward
from torch import nn

import ds_peft_patch
from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.wrapping import wrapped

pytestmark = pytest.mark.gpu


def in_a_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.zero3(world_size=2)
def test_responder_launches_no_kernel_and_waits_for_no_collective(job, standin):
    plain, model = job.module_pair(lambda: nn.Linear(3, 3).requires_grad_(False))
    x = tiny.noise(1)
    if job.rank == 0:
        await_file(job.folder / "queued")
        for _ in range(40):  # more often than torch has streams
            same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
        same([model.weight.norm(), model.weight.max()], [plain.weight.norm(), plain.weight.max()])
    with standin.measure() as usage:
        dist.all_reduce(x)
        Weights.current.streams.note_write()  # One that is queued behind the collective.
        (job.folder / "queued").touch()
        torch.accelerator.synchronize()
    assert not usage.kernels


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("write", ["by hand", "in place", "merge"])
def test_responder_and_gathers_wait_for_an_earlier_write(job, write):
    plain, model, engine = job.configure(zero={"overlap_comm": True}).trained()
    theirs, ours = (each.get_decoder().layers[0].mlp.down_proj.base_layer.weight for each in (plain, model))
    plain.merge_adapter() if write == "merge" else theirs.mul_(2)
    if write == "by hand":
        ours.all_gather()
        ours.data.mul_(2)
        ours.partition(has_been_updated=True)
    else:
        model.merge_adapter() if write == "merge" else ours.mul_(2)
    if job.rank == 0:
        same(ours.norm(), theirs.norm())
    dist.all_reduce(tiny.noise(1))
    same(tiny.lm_loss(engine, 0, 0), tiny.lm_loss(plain, 0, 0))


@pytest.mark.zero3(world_size=1)
def test_own_stream_is_none_of_deepspeeds(job):
    job.module_pair(lambda: nn.Linear(3, 3))
    Weights.current.streams.add_deepspeeds(None, [taken := Weights.current.streams._own])
    assert Weights.current.streams._own not in (taken, torch.accelerator.current_stream())


@pytest.mark.zero3(world_size=2)
def test_blocks_are_gathered_on_deepspeeds_stream_and_the_host_never_waits(job, standin):
    zero = {"stage3_max_reuse_distance": 0, "overlap_comm": True}
    engine, start, used = job.engine(job.configure(zero=zero).pair(num_hidden_layers=3)[1]), transfer.Gather.start, []
    job.train(engine, steps=3)

    def recording(gather):
        used.append(torch.accelerator.current_stream())
        start(gather)

    with mock.patch.object(transfer.Gather, "start", recording), standin.measure() as usage:
        tiny.lm_loss(engine, 0, 0)
    assert len(used) == 3 and torch.accelerator.current_stream() not in used
    assert not [place for place in usage.syncs if "ds_peft_patch" in place]


@pytest.mark.zero3(world_size=2)
def test_offloaded_weight_is_backed_up_and_then_overwritten(job):
    plain, model = job.configure(offload=True).module_pair(lambda: nn.Linear(9, 9).requires_grad_(False))
    backups = [model.weight.clone(), model.bias.clone()]
    model.bias.ds_tensor.zero_()  # as DeepSpeed's own helpers do
    model.weight.mul_(0.5)
    same(backups, [plain.weight, plain.bias], 0)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("offload", [False, True])
def test_forward_changes_a_weight_that_is_being_prefetched(job, offload):
    zero = {"stage3_max_reuse_distance": 0, "overlap_comm": True}
    plain, model, engine = job.configure(offload=offload, zero=zero).trained()
    for each in (plain, model):
        first, second = each.get_decoder().layers
        weight = second.mlp.up_proj.weight
        first.mlp.register_forward_hook(lambda *_, weight=weight: (weight.mul_(0.5), None)[1])
    same(tiny.lm_loss(engine, 0, 0), tiny.lm_loss(plain, 0, 0))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("bucket", [100, 2000])
def test_backward_fails_with_reductions_under_way(job, offload, bucket):
    plain, model = job.configure(offload=offload, zero={"reduce_bucket_size": bucket, "overlap_comm": True}).pair()
    failing_backward(job, engine := job.engine(model))
    job.train(engine)
    job.train_plain(plain)
    job.same_weights(model, plain)


def under_deepspeeds_gather(model):
    with deepspeed.zero.GatheredParameters([model.lm_head.weight]):
        return model.lm_head.weight.clone()


IN_THREADS = {
    "state dict": peft.get_peft_model_state_dict,
    "norm": lambda model: model.lm_head.weight.norm(),
    "GatheredParameters": under_deepspeeds_gather,
    "forward": lambda model: model(model.lm_head.weight.new_ones((1, 2), dtype=torch.long)).logits,
}


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("read", IN_THREADS)
@pytest.mark.parametrize("engine", [False, True])
def test_new_thread_stays_on_its_ranks_device(job, read, engine):
    plain, model, *_ = job.trained() if engine else map(tiny.lora, job.pair())
    same(in_a_thread(IN_THREADS[read], model), IN_THREADS[read](plain))
    dist.barrier()


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("reader", ["thread", "signal handler"])
def test_read_while_a_weight_is_called_available_but_has_not_arrived(job, reader):
    plain, model, engine = job.configure(zero={"overlap_comm": True, "stage3_max_reuse_distance": 0}).trained()
    compute, seen, head = torch.accelerator.current_stream(), [], model.lm_head.weight

    def read(*_):
        with deepspeed.get_accelerator().stream(compute):
            seen.append(ds_peft_patch.full_state_dict(model.lm_head)["weight"])

    def waiting(wait, handle, **options):
        wait(handle, **options)
        if head.ds_status.name == "AVAILABLE" and not seen:
            in_a_thread(read) if reader == "thread" else signal.raise_signal(signal.SIGUSR2)

    signal.signal(signal.SIGUSR2, read)
    engine.empty_partition_cache()
    with wrapped(deepspeed.runtime.zero.partition_parameters.MultipleAllGatherHandles, "wait", waiting):
        tiny.lm_loss(engine, 0, 0)
    same(seen, [plain.lm_head.weight], 0)
