import contextlib
import importlib
import os

import pytest
import torch

import ds_peft_patch_launcher as launcher

os.environ.setdefault("HF_HUB_OFFLINE", "1")
launcher.prepare(gpus=torch.cuda.is_available())
pytest_plugins = ["pytester"]

# Done once before ranks are forked, so that no test pays for it. Older libraries lack all but the first.
importlib.import_module("tiny")
with contextlib.suppress(ImportError):
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
for name in ["module_inject.auto_ep_config", "module_inject.auto_ep_layer", "runtime.quantization.config"]:
    with contextlib.suppress(ImportError):
        importlib.import_module(f"deepspeed.{name}")


@pytest.fixture
def job(zero3_config, zero3_tmp_path):
    from harness import Job

    return Job(zero3_config, zero3_tmp_path)


@pytest.fixture(scope="session")
def cpu_adam():
    """Compile DeepSpeed's offloaded optimizer once, outside any test's time limit."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    CPUAdamBuilder().load(verbose=False)
