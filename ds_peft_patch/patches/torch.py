"""Patches of torch.nn. Each sends an unpartitioned module straight to the original."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ds_peft_patch import zero
from ds_peft_patch.patches.common import Original
from ds_peft_patch.patching import bind, installer, patch, replaced


@installer("embedding_forward", "torch")
def look_up_rows(torch: Any) -> Iterator[None]:
    """A placeholder is 1-D, so torch refuses it: `'weight' must be 2-D`."""
    embedding = torch.nn.Embedding
    with replaced(embedding, "forward", zero.embedding.patched_forward(embedding.forward)):
        yield


@patch("embedding_from_pretrained", "torch", "nn.Embedding.from_pretrained", needs=("embeddings", "freeze"))
def share_partitioned_table(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch refuses a placeholder here too. Share the shards instead of gathering them."""
    arguments = bind(original, args, kwargs)
    table = zero.shards.source_of(arguments["embeddings"])
    if table is None or zero.shards.is_held(table):
        return original(*args, **kwargs)
    return zero.copies.embedding_around(
        table, arguments["freeze"], lambda stand_in: original(**{**arguments, "embeddings": stand_in})
    )


@patch("load_state_dict", "torch", "nn.Module._load_from_state_dict")
def load_into_shards(original: Original, module: Any, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    """torch compares shapes with the placeholder's, or writes to a gathered copy that is then thrown away."""
    zero.loading.load(module, state_dict, prefix, lambda state: original(module, state, prefix, *args, **kwargs))


@patch("dtype_cast", "torch", "nn.Module._apply")
def cast_shards(original: Original, module: Any, fn: Original, recurse: bool = True) -> Any:
    return zero.casts.convert(module, fn, recurse, lambda: original(module, fn, recurse))


@patch("deepcopy", "torch", "nn.Parameter.__deepcopy__")
def copy_shards(original: Original, param: Any, memo: dict[int, Any]) -> Any:
    """torch copies the placeholder and drops the marks. Inside the user's own gather, its whole copy is wanted."""
    if id(param) in memo or not zero.shards.is_partitioned(param) or zero.shards.is_held(param):
        return original(param, memo)
    memo[id(param)] = zero.copies.copy_of(param)
    return memo[id(param)]


@patch("deepcopy", "torch", "nn.Module.__getstate__")
def leave_engine_behind(original: Original, module: Any) -> Any:
    return zero.engines.without_engine(original(module))


@patch("deepcopy", "torch", "nn.Module.__setstate__")
def adopt_copy(original: Original, module: Any, state: dict[str, Any]) -> None:
    original(module, zero.engines.without_engine(state))  # RNNs do not call Module.__getstate__.
    zero.copies.revive(module)
