"""`--ds-peft-patch`, the `zero3` marker and its fixtures."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import ds_peft_patch_launcher as launcher

_SHARED_FOLDER = "DS_PEFT_PATCH_TEST_FOLDER"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ds-peft-patch", action="store_true", help="activate ds_peft_patch")
    parser.addoption(
        "--zero3-gpu", action="store_true", help="run every rank on a GPU, sharing one if need be, or stop"
    )
    parser.addini("ds_peft_patch", "activate ds_peft_patch", type="bool", default=False)
    parser.addini("zero3_spawn", "start each rank as a fresh process, as is done on GPUs", type="bool", default=False)
    _leave_no_bytecode()  # Here, because the next hook runs after conftest.py has made its imports.


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "zero3(world_size=2, timeout=120): run the test on that many real ranks")
    if config.getoption("--zero3-gpu") and not _gpus(config):
        raise pytest.UsageError("--zero3-gpu needs a GPU. torch sees none, or DS_ACCELERATOR is cpu.")
    if _activated(config):
        importlib.import_module("ds_peft_patch").enable()


def default_config() -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        # The default bucket is a buffer of 2 GB on each rank.
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1_000_000},
    }


@pytest.fixture
def zero3_config() -> dict[str, Any]:
    """A ZeRO-3 config that keeps no parameter gathered, so that tiny models do not pass by accident."""
    return default_config()


@pytest.fixture
def zero3_tmp_path(tmp_path: Path) -> Path:
    """An empty folder, the same on every rank."""
    return Path(os.environ[_SHARED_FOLDER]) if launcher.is_spawned_rank() else tmp_path


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("zero3")
    if marker is None:
        return None
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        pytest.fail("zero3 cannot run an async test", pytrace=False)
    world_size, timeout = _settings(*marker.args, **marker.kwargs)
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    outcome = _run(pyfuncitem, functools.partial(pyfuncitem.obj, **arguments), world_size, timeout)
    for result in outcome.ranks:
        pyfuncitem.add_report_section("call", f"rank {result.rank}", result.output)
    if outcome.ok:
        return True
    first = outcome.failures[0]
    if not outcome.timed_out and all(
        r.error in ("Skipped", "XFailed") or r.status == "stopped" for r in outcome.failures
    ):
        (pytest.skip if first.error == "Skipped" else pytest.xfail)(first.message)
    headline = f"no result after {timeout:g} s" if outcome.timed_out else f"rank {first.rank} {first.status}"
    pytest.fail(f"{headline}: {first.error} {first.message}\n{outcome.report()}", pytrace=False)


def _leave_no_bytecode() -> None:
    """pytest caches rewritten bytecode in every package of a plugin's distribution, and pip does not uninstall that.

    `import ds_peft_patch` would then find the leftover folder, succeed, and patch nothing.
    """
    for finder in sys.meta_path:
        getattr(finder, "_must_rewrite", set()).discard("ds_peft_patch")
    for module in (__file__, launcher.__file__):
        for cached in Path(module).parent.glob("__pycache__/*-pytest-*"):
            with contextlib.suppress(OSError):
                cached.unlink()


def _settings(world_size: int = 2, timeout: float = 120) -> tuple[int, float]:
    if world_size < 1 or timeout <= 0:
        raise pytest.UsageError("zero3 needs a positive world_size and timeout")
    return world_size, timeout


def _activated(config: pytest.Config) -> bool:
    return bool(config.getoption("--ds-peft-patch") or config.getini("ds_peft_patch"))


def _gpus(config: pytest.Config) -> int:
    if config.getoption("--zero3-gpu"):  # of whatever kind DeepSpeed has found
        launcher.prepare(gpus=True)
        accelerator = importlib.import_module("deepspeed").get_accelerator()
        return 0 if accelerator.device_name() == "cpu" else accelerator.device_count()
    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else importlib.import_module("torch").cuda.device_count()


def _run(item: pytest.Function, test: Callable[[], object], world_size: int, timeout: float) -> launcher.Outcome:
    if launcher.is_spawned_rank():
        launcher.prepare(gpus=True)
        launcher.serve_as_rank(test)
    config, gpus = item.config, _gpus(item.config)
    if not gpus and not config.getini("zero3_spawn"):
        return launcher.run_forked(test, world_size, timeout)
    env = {_SHARED_FOLDER: str(item.funcargs.get("zero3_tmp_path", "")), "PYTEST_ADDOPTS": ""}
    if gpus < world_size and not config.getoption("--zero3-gpu"):
        if gpus:
            text = f"{world_size} ranks but {gpus} GPU(s), so this test runs on the CPU. With --zero3-gpu they share."
            item.warn(pytest.PytestWarning(text))
        env |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", f"{item.path}::{item.nodeid.partition('::')[2]}", "-s", "-q"]
    command += ["-o", "addopts=", "-p", "no:cacheprovider", f"--rootdir={config.rootpath}"]
    command += ["-c", str(config.inipath)] if config.inipath else []
    command += ["--ds-peft-patch"] if _activated(config) else []
    return launcher.run_spawned(command, env, world_size, timeout)
