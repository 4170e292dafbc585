"""Patches of torch.nn. Each sends an unpartitioned module straight to the original."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING

from ds_peft_patch import compiling, engine, runner, tensors, weights
from ds_peft_patch.patches import names
from ds_peft_patch.wrapping import Call, T

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ds_peft_patch.engine.hooks import ModuleState
    from ds_peft_patch.weights.gather import StateDict


@names.EMBEDDING_FORWARD.installs("torch")
def look_up_rows(_: ModuleType) -> AbstractContextManager[None]:
    """A placeholder is 1-D, so torch refuses it: `'weight' must be 2-D`."""
    return runner.embedding.looking_up_rows()


@names.EMBEDDING_FROM_PRETRAINED.wraps("torch:nn.Embedding.from_pretrained")
def share_partitioned_table(call: Call[nn.Embedding], embeddings: Tensor, freeze: bool) -> nn.Embedding:
    """torch refuses a placeholder here too. Share the shards instead of gathering them."""
    return weights.copies.embedding_around(call, embeddings, freeze)


@names.LOAD_STATE_DICT.wraps("torch:nn.Module._load_from_state_dict")
def load_into_shards(
    call: Call[None], module: nn.Module, /, state_dict: StateDict, prefix: str, local_metadata: dict[str, object]
) -> None:
    """With `assign=True`, torch would replace the partitioned parameters."""
    weights.loading.load(call, module, state_dict, prefix, bool(local_metadata.get("assign_to_params_buffers")))


@names.DTYPE_CAST.wraps("torch:nn.Module._apply")
def cast_shards(call: Call[T], module: nn.Module, /, fn: Callable[[Tensor], Tensor], recurse: bool) -> T:
    """`.to(...)` casts or moves only the placeholders."""
    return weights.convert.apply(call, module, fn, recurse)


@names.DEEPCOPY.wraps("torch:nn.Parameter.__deepcopy__")
def copy_shards(call: Call[nn.Parameter], param: nn.Parameter, /, memo: dict[int, object]) -> object:
    """torch copies the placeholder and drops DeepSpeed's attributes."""
    return weights.copies.deepcopy(call, param, memo)


@names.DEEPCOPY.wraps("torch:nn.Module.__getstate__")
def leave_engine_behind(call: Call[ModuleState]) -> ModuleState:
    """The copy would get the hooks of the original's engine."""
    return engine.copies.get_state(call)


@names.DEEPCOPY.wraps("torch:nn.Module.__setstate__")
def adopt_copy(call: Call[None], module: nn.Module, /, state: ModuleState) -> None:
    """Nothing would gather for the copy."""
    engine.copies.set_state(call, module, state)


@names.TRUE_WEIGHTS.wraps("torch:nn.Module._save_to_state_dict")
def state_dict_beside_training(
    call: Call[None], module: nn.Module, /, destination: StateDict, prefix: str, keep_vars: bool
) -> None:
    """Another thread may be gathering and releasing these weights."""
    tensors.bystanders.add_to_state_dict(call, module, destination, prefix, keep_vars)


@names.TRUE_WEIGHTS.wraps("torch:nn.RNNBase.flatten_parameters")
def flatten_nothing(call: Call[None]) -> None:
    """On a GPU this would gather a recurrent layer's weights. It leaves placeholders alone, as they share a pointer."""
    tensors.intercept.with_placeholders(call)


@names.TRUE_WEIGHTS.wraps("torch:save")
def save_one_step(call: Call[None], obj: object) -> None:
    """It reads one weight after another, and another thread may step in between."""
    tensors.bystanders.save(call, obj)


@names.ENGINE_TRACKING.installs("torch._dynamo")
def leave_plugin_uncompiled(dynamo: ModuleType) -> AbstractContextManager[None]:
    """Under `engine.compile()`, Dynamo would trace our rounds and fail."""
    return compiling.untraced(dynamo.trace_rules)
