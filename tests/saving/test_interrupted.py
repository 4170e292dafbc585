"""Saves from signal handlers and threads, at the worst moments. test_chaos.py draws others."""

import copy
import signal
import threading
import time

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved
from peft import get_peft_model_state_dict

import ds_peft_patch


def interrupt_in(seconds, number):
    threading.Timer(seconds, signal.pthread_kill, (threading.main_thread().ident, number)).start()


@pytest.mark.zero3(world_size=2)
def test_handler_waits_for_the_end_of_the_optimizer_step(job):
    def save(*_):
        model.save_pretrained(job.folder / "adapter")

    plain, model, engine = job.trained()
    before = signal.signal(signal.SIGUSR2, save)
    assert (before, signal.getsignal(signal.SIGUSR2)) == (signal.SIG_DFL, save)
    if job.rank == 0:
        engine.optimizer.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGUSR2))
    job.train(engine, steps=1)
    job.train_plain(plain, steps=1)
    dist.barrier()
    same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_save_after_ctrl_c_while_a_rank_waits_for_the_other(job, lockstep, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", lockstep)
    plain, model, engine = job.trained()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.barrier()
    with pytest.raises(KeyboardInterrupt):
        interrupt_in(1, signal.SIGINT)
        time.sleep(100 * job.rank)
        tiny.lm_loss(engine, 0, 0)
        time.sleep(100)
    model.save_pretrained(job.folder / "adapter")
    same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))


@pytest.mark.zero3(world_size=2)
def test_thread_that_reads_a_state_dict_across_a_step_is_refused(job):
    _, model, engine = job.trained()
    half_read, stepped, outcome = threading.Event(), threading.Event(), []

    def read():
        state = model.state_dict()
        first, second = [value for key, value in state.items() if "lora_" in key][:2]
        copy.deepcopy(first)
        half_read.set()
        stepped.wait()
        next(iter(state.values())).clone()  # It is frozen.
        with pytest.raises(ds_peft_patch.UnsupportedError, match="mix two steps") as raised:
            second.clone()
        outcome.append(raised)

    if job.rank == 0:
        (thread := threading.Thread(target=read)).start()
        half_read.wait()
    job.train(engine, steps=1)
    if job.rank == 0:
        stepped.set()
        thread.join()
        assert outcome


@pytest.mark.zero3(world_size=2, timeout=40)
def test_thread_saves_a_prompt_encoder_beside_a_forward_that_writes_its_weights(job):
    def write(module, _):
        if job.rank == 0 and not thread.ident:
            thread.start()
            time.sleep(1)  # The save is now waiting for this forward.
        module.weight.data.mul_(1)

    torch.manual_seed(0)
    model = peft.get_peft_model(job.pair()[1], peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    engine, thread = job.engine(model, lr=0.0), threading.Thread(target=model.save_pretrained, args=[job.folder / "a"])
    model.base_model.lm_head.register_forward_pre_hook(write)
    job.train(engine, steps=1)
    if job.rank == 0:
        thread.join()
    dist.barrier()
    same(saved(job.folder / "a"), get_peft_model_state_dict(model))
