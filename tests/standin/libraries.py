"""Making the libraries that keep lists of known devices choose this one."""

import importlib.util
import os
import sys

import torch

from standin import device


def _deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"  # while it is imported
    from deepspeed.accelerator import set_accelerator

    from standin.accelerator import StandinAccelerator

    set_accelerator(StandinAccelerator())


def _accelerate():
    from accelerate import DistributedType, PartialState

    prepare_backend = PartialState._prepare_backend

    def choose_backend(self, cpu=False, *args, **kwargs):
        if cpu or int(os.environ.get("LOCAL_RANK", -1)) == -1:
            return prepare_backend(self, cpu, *args, **kwargs)
        return device.BACKEND, DistributedType.MULTI_GPU

    def choose_device(self):
        self.device = torch.device("cpu") if self._cpu else torch.device(device.NAME, self.local_process_index)
        if not self._cpu:
            device.set_device(self.device)

    PartialState._prepare_backend, PartialState.set_device = choose_backend, choose_device
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{device.NAME}:0"  # Trainer's choice when there is no launcher


def _safetensors():
    import safetensors.torch

    safe_open = safetensors.safe_open

    class OnDevice:
        def __init__(self, file, target):
            self._file, self._target = file, target

        def __enter__(self):
            return self

        def __exit__(self, *error):
            return self._file.__exit__(*error)

        def __getattr__(self, name):
            return getattr(self._file, name)

        def get_tensor(self, name):
            return self._file.get_tensor(name).to(self._target)

        def get_tensors(self):
            return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def open_anywhere(filename, framework, device="cpu", **kwargs):
        if isinstance(device, int) or str(device).startswith("standin"):
            return OnDevice(safe_open(filename, framework, "cpu", **kwargs), device)
        return safe_open(filename, framework, device, **kwargs)

    safetensors.safe_open = safetensors.torch.safe_open = open_anywhere


def _kernels():
    """transformers asks it for faster layers, and it raises for a device that it has none for."""
    importlib.import_module("kernels")
    for name, module in list(sys.modules.items()):
        if name.startswith("kernels.") and "_validate_device_type" in vars(module):
            module._validate_device_type = lambda device_type: None


def _transformers():
    importlib.import_module("transformers.training_args").is_torch_bf16_gpu_available = device.is_bf16_supported


def install():
    for adapt in (_safetensors, _kernels, _deepspeed, _accelerate, _transformers):
        if importlib.util.find_spec(adapt.__name__[1:]):
            adapt()
