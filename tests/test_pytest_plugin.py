import os
import re
import signal
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

import ds_peft_patch_launcher as launcher
from pytest_ds_peft_patch import plugin

SUITE = """
import os, pathlib, subprocess, sys, time
import pytest
import torch.distributed as dist

def test_active():
    assert sys.modules["ds_peft_patch"].status()["embedding_forward"].state == "applied"

@pytest.mark.zero3(world_size=2)
def test_fails():
    assert dist.get_rank() == 0, "only on the second rank"
    dist.barrier()

@pytest.mark.zero3(world_size=2, timeout=3)
def test_hangs():
    child = subprocess.Popen(["sleep", "100"])
    pathlib.Path(f"pids{dist.get_rank()}").write_text(f"{os.getpid()} {child.pid}")
    time.sleep(100) if dist.get_rank() else dist.barrier()

@pytest.mark.zero3
def test_dies():
    os._exit(7) if dist.get_rank() else dist.barrier()

@pytest.mark.zero3(world_size=3)
def test_skips():
    pytest.skip("for a reason")

@pytest.mark.zero3(3)
@pytest.mark.parametrize("factor", [1, 2])
def test_runs_after_all_that(factor):
    assert dist.get_world_size() * factor in (3, 6)
"""
EXAMPLE = Path(__file__).parents[1] / "examples" / "test_my_model.py"


def test_failures_and_hangs_are_reported_and_leave_nothing_behind(pytester):
    shared_memory = set(os.listdir("/dev/shm"))
    pytester.makepyfile(test_suite=SUITE, test_example=EXAMPLE.read_text())
    result = pytester.runpytest_subprocess("--ds-peft-patch", timeout=240)
    result.assert_outcomes(passed=5, failed=3, skipped=1)
    output = result.stdout.str()
    assert re.search(r"(?s)rank 1 raised.*test_suite.py.*in test_fails.*only on the second rank", output)
    assert re.search(r"(?s)no result after 3 s.*rank 0 stopped.*in barrier.*rank 1 stopped.*in test_hangs", output)
    assert "with exit code 7" in output
    pids = [int(pid) for path in pytester.path.glob("pids*") for pid in path.read_text().split()]
    assert len(pids) == 4
    assert not [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]
    assert set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.cpu("forks its own ranks")
def test_main_threads_stack_outlives_a_dump_that_kills_the_rank():
    def stuck():
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        dist.barrier()
        assert dist.get_rank() == 0
        time.sleep(60)

    assert "in stuck" in launcher.run_forked(stuck, 2, 60).ranks[0].details


def test_ranks_as_fresh_processes(pytester):
    pytester.makeini("[pytest]\nds_peft_patch = true\nzero3_spawn = true")
    pytester.makepyfile(test_example=EXAMPLE.read_text())
    pytester.runpytest_subprocess("-k", "5", timeout=240).assert_outcomes(passed=1)


def test_gpu_is_never_given_up_in_silence(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = pytester.runpytest_subprocess("--zero3-gpu", timeout=120)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--zero3-gpu needs a GPU" in result.stderr.str()


@pytest.mark.parametrize("asked", [False, True])
def test_ranks_share_too_few_gpus_or_warn(asked):
    item = mock.Mock(funcargs={}, nodeid="a::b", **{"config.getoption.return_value": asked})
    with mock.patch.object(plugin, "_gpus", lambda _: 1), mock.patch.object(launcher, "run_spawned") as spawn:
        plugin._run(item, print, 2, 1)
    assert ("DS_ACCELERATOR" in spawn.call_args.args[1]) == item.warn.called == (not asked)
    assert launcher.variables_for_gpu(1, 2, 2) == {"LOCAL_RANK": "1"}
    assert launcher.variables_for_gpu(1, 2, 1).items() >= {"LOCAL_RANK": "0", "NCCL_HOSTID": "rank1"}.items()


@pytest.mark.parametrize(("variable", "imported"), [("", False), ("1", True)])
def test_installing_activates_nothing_and_the_variable_survives_w_error(pytester, monkeypatch, variable, imported):
    monkeypatch.setenv("DS_PEFT_PATCH", variable)
    pytester.makepyfile(f"import sys\ndef test_it():\n    assert ('ds_peft_patch' in sys.modules) == {imported}")
    pytester.runpytest_subprocess("-W", "error", timeout=60).assert_outcomes(passed=1)
