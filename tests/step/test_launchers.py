"""Activation by variable under the real launchers, and no launcher at all."""

import os
import socket
from pathlib import Path

import deepspeed.comm
import processes
import pytest
import tiny
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from harness import same, saved
from transformers import TrainingArguments

from ds_peft_patch.fixes import single_rank

SCRIPT = str(Path(__file__).with_name("launched.py"))
LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "deepspeed": "deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    "none": "python",
}


def start(name, folder, **variables):
    return processes.launch([*LAUNCHERS[name].split(), SCRIPT, str(folder)], {"DS_PEFT_PATCH": "1", **variables}, 150)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_rank_0_saves_after_rank_1_has_finished(name, tmp_path):
    output, status = start(name, tmp_path)
    assert status == 0, output
    assert sorted(tuple(tensor.shape) for tensor in saved(tmp_path).values()) == [(2, 5), (3, 2)]
    assert (tmp_path / "world_size").read_text() == ("1" if name == "none" else "2")
    assert output.count("no launcher found") == (name == "none")
    assert "failed on SocketImpl" not in output  # what torch logs when a thread polls a store that has gone


@pytest.mark.parametrize("ending", ["exit", "crash"])
def test_failed_rank_does_not_stay_to_serve(ending, tmp_path):
    _, status = start("torchrun", tmp_path, RANK_1_ENDS_WITH=ending, RANK_0_SLEEPS="1000")
    assert status != 0


@pytest.mark.parametrize("variable", ["RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID"])
def test_real_launchers_are_left_alone(variable, monkeypatch):
    monkeypatch.setenv(variable, "0")
    before = dict(os.environ)
    assert not single_rank.become_single_rank()
    assert os.environ == before


def forget_launcher():
    dist.destroy_process_group()
    deepspeed.comm.comm.cdb = None
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[variable]


@pytest.mark.zero3(world_size=1)
def test_trainer_without_a_launcher(job):
    forget_launcher()
    tiny.llama().save_pretrained(job.folder / "base")
    for name, config in (("plain", None), ("zero3", job.config)):
        trainer = tiny.trainer(
            lambda: tiny.lora(tiny.LlamaForCausalLM.from_pretrained(job.folder / "base")),
            job.folder / name,
            config,
            use_cpu=False,
        )
        trainer.train()
        trainer.save_model()
    assert trainer.deepspeed.zero_optimization_stage() == 3
    same(saved(job.folder / "zero3"), saved(job.folder / "plain"))


@pytest.mark.zero3(world_size=1)
def test_training_arguments_leave_the_port_to_ranks_launched_later(job):
    forget_launcher()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["MASTER_PORT"] = str(port)
    TrainingArguments(job.folder, deepspeed=job.config)
    assert dist.is_initialized()
    with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))) as server:
        assert server.getsockname()[1] == port


@pytest.mark.zero3(world_size=1)
def test_accelerate_without_a_launcher(job):
    forget_launcher()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=job.config))
    assert accelerator.prepare(tiny.llama()).zero_optimization_stage() == 3
