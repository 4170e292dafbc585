"""Whether transformers builds a model partitioned. It goes by a global ZeRO-3 config, whatever else is true."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ds_peft_patch import activity
from ds_peft_patch.ranks import groups
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights import construction
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_INTEGRATION = "transformers.integrations.deepspeed"


@contextmanager
def unpartitioned() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(construction.suspended())
        stack.enter_context(_live_config(None))
        yield


def build(call: Call[T], cls: type[PreTrainedModel]) -> T:
    """`from_pretrained` or `from_config`."""
    integration = sys.modules.get(_INTEGRATION)
    is_live, init = integration and integration.is_deepspeed_zero3_enabled(), construction.active_init()
    if not (is_live or init) or call.kwargs.get("quantization_config"):  # Those are partitioned by the engine.
        return call()
    # Opening a channel would need all ranks, and a checkpoint that is quantized loads without them.
    channel = groups.open_channel(construction.group_for_new_weights()) if runtime.serving else None
    if channel and len(channel.members(f"loading {cls.__name__}", cls.__name__, patient=True)) < channel.size:
        activity.count("models that only some ranks loaded, and got whole")
        with unpartitioned():
            return call()
    if is_live or call.function.__name__ != "from_pretrained":
        return call()
    # The zero.Init that transformers now opens does nothing inside the user's.
    with _live_config(SimpleNamespace(is_zero3=lambda: True, config=None)):
        return call()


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


def _live_config(config: object) -> AbstractContextManager[None]:
    if not (integration := sys.modules.get(_INTEGRATION)):
        return nullcontext()
    return replaced(integration, "_hf_deepspeed_config_weak_ref", lambda: config)
