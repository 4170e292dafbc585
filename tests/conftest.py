import importlib
import os

import pytest
import torch

import ds_peft_patch_launcher as launcher

os.environ.setdefault("HF_HUB_OFFLINE", "1")
launcher.prepare(gpus=torch.cuda.is_available())
pytest_plugins = ["pytester"]

importlib.import_module("tiny")  # Imported before ranks are forked, so that no test pays for it.


@pytest.fixture
def job(zero3_config, zero3_tmp_path):
    from harness import Job

    return Job(zero3_config, zero3_tmp_path)


@pytest.fixture(scope="session")
def cpu_adam():
    """Compile DeepSpeed's offloaded optimizer once, outside any test's time limit."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    CPUAdamBuilder().load(verbose=False)
