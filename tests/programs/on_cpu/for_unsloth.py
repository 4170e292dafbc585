"""What Unsloth needs on a CPU. Its loader, its fused LoRA functions and its kernels run as they are."""

import os
import sys
from types import SimpleNamespace

import wrapt

os.environ |= {"UNSLOTH_ALLOW_CPU": "1", "UNSLOTH_COMPILE_DISABLE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
_ANSWERS = {
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(name="CPU", major=8, minor=0, total_memory=2**34),
    "is_bf16_supported": True,
}


@wrapt.when_imported("triton")
def _(triton):
    """unsloth_zoo resets the variable."""
    triton.knobs.runtime.interpret = True


@wrapt.when_imported("torch")
def _(torch):
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)


@wrapt.when_imported("unsloth")
def _(_):
    import torch

    for module in [module for name, module in sys.modules.items() if name.startswith("unsloth")]:
        if "DEVICE_TYPE_TORCH" in vars(module):
            module.DEVICE_TYPE_TORCH = "cpu"
    llama = sys.modules["unsloth.models.llama"]
    llama._base_weight_dtype = lambda _: torch.bfloat16  # For fp32 it would turn its fused functions off.

    # Its cache of rotary embeddings has an entry for each GPU.
    llama.DEVICE_COUNT, llama.get_current_device = 1, lambda: "cpu"

    def fill_the_first(cache, _):
        cache._set_cos_sin_cache(cache.current_rope_size, torch.device("cpu", 0), torch.float32)
        return 0

    llama.LlamaRotaryEmbedding._ensure_rope_cache = fill_the_first
