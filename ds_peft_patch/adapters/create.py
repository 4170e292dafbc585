"""Creating and combining adapters on partitioned layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_peft_patch.adapters import state
from ds_peft_patch.errors import UnsupportedError
from ds_peft_patch.patching import wrapped
from ds_peft_patch.zero import casts, engines, reads, shards, writes


def around_target(config: Any, target: nn.Module) -> AbstractContextManager[None]:
    """A tuner may read the layer that it wraps, as DoRA does, or change it, as PiSSA does."""
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if _needs_only_sizes(config, base):
        return nullcontext()
    return writes.editing(shards.partitioned_in(target), f"adding an adapter to a {type(base).__name__}", likely=False)


def check_targets(tuner: Any, model: nn.Module, config: Any) -> None:
    """Refuse what cannot work before the first layer is replaced."""
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention) and tuner._check_target_module_exists(config, name):
            refuse_attention(module)


def refuse_attention(base: nn.Module) -> None:
    if isinstance(base, nn.MultiheadAttention) and shards.has_partitioned(base):
        raise UnsupportedError(
            "PEFT adapts nn.MultiheadAttention by replacing its parameters in every forward, which ZeRO-3 cannot "
            "follow.\nTarget its feed-forward layers, or an attention that is built from nn.Linear."
        )


def _needs_only_sizes(config: Any, base: nn.Module) -> bool:
    if type(config) is not LoraConfig or not isinstance(base, nn.Linear | nn.Embedding | Conv1D):
        return False
    variants = [value for name, value in vars(config).items() if name.endswith("_config") and name != "runtime_config"]
    tied = getattr(config, "ensure_weight_tying", False)
    return config.init_lora_weights in (True, False, "gaussian") and not (config.use_dora or tied or any(variants))


def around_sources(tuner: nn.Module, names: Sequence[str]) -> AbstractContextManager[None]:
    """The adapters that `add_weighted_adapter` combines. The new one is ordinary until an engine takes it."""
    return reads.held(shards.partitioned_in(state.adapter_members(tuner, names)), "combining adapters")


@contextmanager
def upcasting(model: nn.Module, name: str) -> Iterator[None]:
    """PEFT's upcast of an adapter to fp32, which would cast only placeholders or replace them by empty parameters."""
    members = {id(param) for param in shards.partitioned_in(state.adapter_members(model, [name]))}
    slots = [(m, key, p, p.dtype) for m in model.modules() for key, p in m._parameters.items() if id(p) in members]
    yield
    wider = {}
    for module, key, param, dtype in slots:
        wanted = module._parameters.get(key).dtype
        module._parameters[key], param.data = param, param.data.to(dtype)
        if wanted != dtype and not shards.engine_of(param):  # An engine has settled on its dtypes.
            wider[param] = wanted
    with casts.casting(list(wider), "upcasting the adapter"):
        for param, dtype in wider.items():
            param.data = param.data.to(dtype)


@contextmanager
def rewriting(model: nn.Module, what: str) -> Iterator[None]:
    """Around code that writes into the adapters of `model`, or into `model` itself if it is a prompt encoder."""
    members = state.adapter_members(model, model.peft_config) if hasattr(model, "peft_config") else model
    with (
        writes.editing(shards.partitioned_in(members), f"changing the adapter in {what}"),
        wrapped(torch.utils, "swap_tensors", _keep_marks),
    ):
        yield


def _keep_marks(swap: Callable[..., None], param: Tensor, value: Tensor) -> None:
    """Hot-swapping swaps whole tensors, and DeepSpeed's attributes would go with them."""
    if shards.is_partitioned(param):
        param.data = value.detach().to(param)
    else:
        swap(param, value)


def projecting(module: nn.Module) -> AbstractContextManager[None]:
    """Around the forward of CPT's encoder or of an OFT layer. Only the constrained kind of OFT changes its weights."""
    if isinstance(module, BaseTunerLayer):
        flags = [vars(part).get("coft") for part in module.modules()]
        if not any(any(flag.values()) if isinstance(flag, dict) else flag for flag in flags):
            return nullcontext()
    members = state.adapter_members(module, module.active_adapters) if isinstance(module, BaseTunerLayer) else module
    params = shards.partitioned_in(members)
    engines.fetch_with(module, params)
    return writes.editing(params, f"running {type(module).__name__}", likely=False, optional=True)
