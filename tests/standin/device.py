"""`torch.standin`, the counterpart of `torch.cuda`, and the process-group backend "sccl"."""

import contextlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import cpp_extension

NAME, BACKEND = "standin", "sccl"
SOURCE = Path(__file__).parent / "csrc/module.cpp"
native = cpp_extension.load("standin_for_tests", [str(SOURCE)], extra_cflags=["-O1", "-w"])

Stream, Event = torch.Stream, torch.Event
current_device, set_device = torch.accelerator.current_device_index, torch.accelerator.set_device_index
current_stream, synchronize = torch.accelerator.current_stream, torch.accelerator.synchronize
memory_allocated, max_memory_allocated = torch.accelerator.memory_allocated, torch.accelerator.max_memory_allocated
memory_stats, reset_peak_memory_stats = torch.accelerator.memory_stats, torch.accelerator.reset_peak_memory_stats
empty_cache, mem_get_info = torch.accelerator.empty_cache, torch.accelerator.get_memory_info
_is_in_bad_fork = native.in_bad_fork


def is_available():
    return True


is_initialized = is_available


def is_bf16_supported(including_emulation=True):
    return True


def device_count():
    return int(os.environ.get("STANDIN_DEVICES", 8))


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


def default_stream(device=None):
    return Stream(stream_id=0, device_index=_index(device), device_type=current_stream().device_type)


@contextlib.contextmanager
def stream(stream):
    stream = stream or current_stream()
    with device(stream.device):
        before = current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


def generator(device=None):
    return native.default_generator(_index(device))


def manual_seed(seed):
    generator().manual_seed(seed)


def manual_seed_all(seed):
    for index in range(device_count()):
        generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return generator(device).get_state()


def set_rng_state(state, device=None):
    generator(device).set_state(state)


def _collectives(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
    return native.collectives(dist.ProcessGroupGloo(store, rank, size, options))


def install():
    own = {"empty.memory_format", "empty_strided", "set_", "copy_", "record_stream", "native_dropout", "histc"}
    views = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
    views |= {"set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    cpu = {name.removeprefix("aten::") for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")}
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, sys.modules[__name__])
    native.install(sorted(cpu - own - views | {"convolution", "convolution_backward"}), sorted(views))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.register_backend(BACKEND, _collectives, devices=[NAME])
