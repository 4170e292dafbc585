"""Whether transformers builds a model partitioned. It goes by a global ZeRO-3 config, whatever else is true."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch.distributed as dist

from ds_peft_patch import activity
from ds_peft_patch.ranks import early, groups
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import construction, loading
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_INTEGRATION = "transformers.integrations.deepspeed"


class _Alone(Exception):
    """Not all ranks are building this model."""


@contextmanager
def unpartitioned() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(construction.suspended())
        stack.enter_context(_live_config(None))
        yield


def would_partition() -> bool:
    return _is_live() or construction.active_init() is not None


def build(call: Call[T], cls: type[PreTrainedModel]) -> T:
    """`from_pretrained` or `from_config`."""
    if not would_partition() or call.kwargs.get("quantization_config"):  # Those are partitioned by the engine.
        return call()
    with ExitStack() as stack, suppress(_Alone):
        if construction.active_init() or groups.open_channel(construction.group_for_new_weights()):
            _require_all_ranks(cls)
        else:  # A checkpoint that turns out to be quantized opens no zero.Init, and must not wait for other ranks.
            stack.enter_context(construction.before_init(lambda: _require_all_ranks(cls)))
        if not _is_live() and call.function.__name__ == "from_pretrained":
            # The zero.Init that transformers now opens does nothing inside the user's.
            stack.enter_context(_live_config(SimpleNamespace(is_zero3=lambda: True, config=None)))
        built = call()
        if call.function.__name__ == "from_pretrained":
            loading.spread_ordinary(built[0] if isinstance(built, tuple) else built, f"loading {cls.__name__}")
        return built
    activity.count("models that only some ranks loaded, and got whole")
    with unpartitioned():
        return call()


def _require_all_ranks(cls: type[PreTrainedModel]) -> None:
    if not runtime.serving:
        return
    if channel := groups.open_channel(group := construction.group_for_new_weights()):
        all_come = len(channel.members(f"loading {cls.__name__}", cls.__name__, patient=True)) == channel.size
    else:
        all_come = bool(runtime.channels) or group is not dist.group.WORLD or early.all_come(cls.__name__)
    if not all_come:
        raise _Alone


def load_what_fits(call: Call[T], model: PreTrainedModel, state: StateDict) -> T:
    """5.x compares no shapes under ZeRO-3. It initializes what it finds missing."""
    if not getattr(call.get("load_config"), "ignore_mismatched_sizes", False):
        return call()
    shapes = {key: value.shape for key, value in model.state_dict(keep_vars=True).items()}
    fitting = state.copy()
    for key, value in state.items():
        if shapes.get(key, shapes.get(f"{model.base_model_prefix}.{key}", value.shape)) != value.shape:
            del fitting[key]
    return call(state_dict=fitting)


def load_what_was_misnamed(call: Call[tuple[list[str], set[str]]], state: StateDict) -> tuple[list[str], set[str]]:
    """Where a renaming leads to no weight, the ordinary loader falls back on the key as it was saved."""
    if not getattr(call.get("load_config"), "weight_mapping", None):
        return call()
    errors, missing = call()
    if found := {key: state[key] for key in sorted(missing & state.keys())}:
        errors += call(state_dict=found, load_config=None)[0]
    return errors, missing - found.keys()


def _is_live() -> bool:
    return bool((integration := sys.modules.get(_INTEGRATION)) and integration.is_deepspeed_zero3_enabled())


def _live_config(config: object) -> AbstractContextManager[None]:
    if not (integration := sys.modules.get(_INTEGRATION)):
        return nullcontext()
    return replaced(integration, "_hf_deepspeed_config_weak_ref", lambda: config)
