import contextlib
import functools
import importlib
import os
import sys

import pytest
import torch

import ds_peft_patch_launcher as launcher

os.environ.setdefault("HF_HUB_OFFLINE", "1")
STANDIN = sys.modules.get("standin")  # by `pytest -p standin`
launcher.prepare(gpus=torch.cuda.is_available())
pytest_plugins = ["pytester"]

# Done once before ranks are forked, so that no test pays for it. Older libraries lack all but the first.
tiny = importlib.import_module("tiny")
with contextlib.suppress(ImportError):
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
for name in ["module_inject.auto_ep_config", "module_inject.auto_ep_layer", "runtime.quantization.config"]:
    with contextlib.suppress(ImportError):
        importlib.import_module(f"deepspeed.{name}")

collect_ignore = ["device"] if tiny.device() == "cpu" else [] if STANDIN else ["device/test_standin.py"]


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("cpu")) and tiny.device() != "cpu":
        pytest.skip(marker.args[0])


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """On the stand-in, a hazard in any process that the test starts fails it."""
    if not STANDIN:
        return (yield)
    report, test = pyfuncitem.config._tmp_path_factory.mktemp("hazards") / "report", pyfuncitem.obj

    @functools.wraps(test)
    def checked(**arguments):
        test(**arguments)
        STANDIN.hazards()  # It looks at the uploads that nothing has waited for.

    with pytest.MonkeyPatch.context() as patch:
        if not launcher.is_spawned_rank():
            patch.setenv("STANDIN_REPORT", str(report))
        patch.setattr(pyfuncitem, "obj", checked)
        result = yield
    if report.exists():
        pytest.fail(f"hazards on the stand-in (STANDIN_TRACE=1 says more):\n{report.read_text()}", pytrace=False)
    return result


@pytest.fixture
def standin():
    return STANDIN or pytest.skip("needs the stand-in's meters")


@pytest.fixture
def job(zero3_config, zero3_tmp_path):
    from harness import Job

    return Job(zero3_config, zero3_tmp_path)


@pytest.fixture(scope="session")
def cpu_adam():
    """Compile DeepSpeed's offloaded optimizer once, outside any test's time limit."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    CPUAdamBuilder().load(verbose=False)
