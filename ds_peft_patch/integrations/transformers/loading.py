"""Loading in transformers, which partitions by a global ZeRO-3 config, whatever else is true."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ds_peft_patch import activity
from ds_peft_patch.patches import FROM_PRETRAINED, LOAD_ADAPTER
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.upstream import (
    PreTrainedModel,
)
from ds_peft_patch.weights import construction, transfer, weight_of, weights_in, write
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.wrapping import Call, T

_MODEL = "transformers.modeling_utils:PreTrainedModel"


class _Alone(Exception):
    """Not all ranks are building this model."""


@FROM_PRETRAINED.wraps(f"{_MODEL}.from_pretrained")
@FROM_PRETRAINED.wraps(f"{_MODEL}._from_config")
def _build(call: Call[T], cls: type[PreTrainedModel], /) -> T:
    """On one rank it would hang, and inside a zero.Init of the user's it would load nothing."""
    partitions = construction.is_config_live() or construction.active_init()
    if not partitions or call.kwargs.get("quantization_config"):  # Those are partitioned by the engine.
        return call()
    with ExitStack() as stack, suppress(_Alone):
        if construction.active_init() or Peers.current.connected(construction.group_for_new_weights()):
            _require_all_ranks(cls)
        else:  # A checkpoint that turns out to be quantized opens no zero.Init, and must not wait for other ranks.
            stack.enter_context(construction.before_init(lambda: _require_all_ranks(cls)))
        if not construction.is_config_live() and call.function.__name__ == "from_pretrained":
            # The zero.Init that transformers now opens does nothing inside the user's.
            stack.enter_context(construction.live_config(SimpleNamespace(is_zero3=lambda: True, config=None)))
        built = call()
        if call.function.__name__ == "from_pretrained":
            _spread_ordinary(built[0] if isinstance(built, tuple) else built, f"loading {cls.__name__}")
        return built
    activity.count("models that only some ranks loaded, and got whole")
    with construction.unpartitioned():
        return call()


def _require_all_ranks(cls: type[PreTrainedModel]) -> None:
    if not construction.all_ranks_build(cls.__name__):
        raise _Alone


@FROM_PRETRAINED.wraps("transformers.modeling_utils:_load_state_dict_into_zero3_model", optional=True)
def _load(call: Call[Any], model_to_load: PreTrainedModel, state_dict: StateDict) -> Any:
    config = call.get("load_config")
    state = _fitting(model_to_load, state_dict) if getattr(config, "ignore_mismatched_sizes", False) else state_dict
    if not getattr(config, "weight_mapping", None):
        return call(state_dict=state)
    errors, missing = call(state_dict=state)
    # It drops a weight that a renaming matches by accident, such as DeepSeek V4's last norm. The ordinary loader falls
    # back on the key as it was saved.
    if found := {key: state[key] for key in sorted(missing & state.keys())}:
        errors += call(state_dict=found, load_config=None)[0]
    return errors, missing - found.keys()


@FROM_PRETRAINED.wraps("transformers.integrations.deepspeed:_apply_weight_conversions_to_state_dict", optional=True)
def _convert(call: Call[StateDict | Iterator[StateDict]]) -> StateDict | Iterator[StateDict]:
    """It joins a layer's experts into one tensor. Earlier releases of 5.x return all layers at once."""

    def one_by_one(parts: Iterator[StateDict]) -> Iterator[StateDict]:
        for part in parts:
            size = sum(value.nbytes for value in part.values() if isinstance(value, Tensor))
            yield part
            del part
            construction.return_heap(size)

    return result if isinstance(result := call(), dict) else one_by_one(result)


def _fitting(model: PreTrainedModel, state: StateDict) -> StateDict:
    """5.x compares no shapes under ZeRO-3, and fails on a head of another size. It initializes what is missing."""
    shapes = {key: value.shape for key, value in model.state_dict(keep_vars=True).items()}
    fitting = state.copy()
    for key, value in state.items():
        if shapes.get(key, shapes.get(f"{model.base_model_prefix}.{key}", value.shape)) != value.shape:
            del fitting[key]
    return fitting


@LOAD_ADAPTER.wraps("transformers.integrations.peft:PeftAdapterMixin.load_adapter")
def _load_adapter(call: Call[T], model: PreTrainedModel, /) -> T:
    """5.x loads it, and finds fault with it, on rank 0, and broadcasts only what is partitioned. A new one is not."""
    import transformers

    weights, what = weights_in(model), "loading an adapter"
    if not weights or transformers.__version__.startswith("4.") or not construction.is_config_live():
        return call()
    with transfer.channel_of(weights[0]).join(what, weights[0].id):
        result = call()
    _spread_ordinary(model, what)
    return result


def _spread_ordinary(model: PreTrainedModel, what: str) -> None:
    """Give all ranks the first one's values of those parameters of a partitioned model that are not partitioned."""
    ordinary = [param for param in model.parameters() if not weight_of(param) and not param.is_meta]
    if ordinary and (weights := weights_in(model)):
        with write.writing(weights[:1], what):
            transfer.broadcast(ordinary, 0, weights[0], what)
