"""EasyAnimate's own loader, which knows nothing of ZeRO-3 and leaves its transformer whole on every rank."""

from __future__ import annotations

from contextlib import nullcontext

import torch

from ds_peft_patch import activity
from ds_peft_patch.patches import EASYANIMATE
from ds_peft_patch.upstream import ModelMixin
from ds_peft_patch.weights import construction
from ds_peft_patch.wrapping import Call, T

_MODULE = "easyanimate.models.transformer3d"


@EASYANIMATE.wraps(f"{_MODULE}:EasyAnimateTransformer3DModel.from_pretrained_2d", optional=True, at_import=True)
@EASYANIMATE.wraps(f"{_MODULE}:HunyuanTransformer3DModel.from_pretrained_2d", optional=True, at_import=True)
@EASYANIMATE.wraps(f"{_MODULE}:Transformer3DModel.from_pretrained_2d", optional=True, at_import=True)
def _load(call: Call[T], cls: type[ModelMixin], /) -> T:
    """It is partitioned wherever transformers' models are. Its scripts also load one on rank 0 alone, to validate."""
    if not construction.is_config_live() and not construction.active_init():
        return call()
    if not construction.all_ranks_build(cls.__name__, briefly=True):
        activity.count("models that only some ranks loaded, and got whole")
        with construction.unpartitioned():
            return call()
    dtype = call.get("torch_dtype") or torch.float32
    with nullcontext() if construction.active_init() else construction.init_of_live_config(dtype=dtype):
        return call(low_cpu_mem_usage=False) if call.get("low_cpu_mem_usage") else call()  # That is the meta device.
