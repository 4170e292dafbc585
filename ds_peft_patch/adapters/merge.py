"""Merging and unmerging.

Any tuner: hold one layer whole and let PEFT do its own arithmetic. Plain LoRA: gather only A and B, and add this
rank's rows of their product to its shard.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft.tuners import lora, tuners_utils
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn

from ds_peft_patch.adapters import create
from ds_peft_patch.patching import replaced
from ds_peft_patch.ranks.channel import Request
from ds_peft_patch.ranks.protocol import Kind
from ds_peft_patch.zero import reads, shards, transfer, writes

_current = threading.local()


class _Job:
    """One merge or unmerge of one or more layers, on which the ranks agree once."""

    def __init__(
        self, root: nn.Module, layers: Sequence[Any], what: str, agreed: bool, names: Sequence[str] | None, safe: bool
    ) -> None:
        self.what, self.agreed = what, agreed
        self.plain = {layer: _weight_of(layer) for layer in layers if agreed and is_plain_lora(layer)}
        self._root, self._names, self._safe = root, names, safe
        self._factors: dict[int, Tensor] = {}

    @functools.cached_property
    def labels(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self._root.named_modules()}

    def adapters(self, layer: Any) -> list[str]:
        wanted = layer.active_adapters if self._names is None else self._names
        return [name for name in dict.fromkeys([*wanted, *layer.merged_adapters]) if _factors_of(layer, name)]

    def add(self, layer: Any, name: str, sign: int, dry_run: bool = False) -> bool:
        params = _factors_of(layer, name)
        if not params:
            return True
        if any(id(param) not in self._factors for param in params):
            self._fetch_from(layer, params)
        a, b = (self._factors[id(param)] for param in params)
        transposed = isinstance(layer, lora.Embedding) or layer.fan_in_fan_out
        left, right = (a.T, b.T) if transposed else (b, a)
        # Where PEFT rounds an fp32 delta to a bf16 weight before it adds it. 0.14 never does.
        rounds = hasattr(layer, "lora_variant") and (self._safe or sign < 0 or isinstance(layer, lora.Embedding))
        scale = sign * layer.scaling[name]
        return writes.add_product(self.plain[layer], left, right, scale, round_first=rounds, dry_run=dry_run)

    def verify(self, layers: Sequence[Any]) -> None:
        """`safe_merge`: a NaN shows in one rank's shard only, and every rank must refuse before any has written."""
        pending = [(x, name) for x in layers for name in self.adapters(x) if name not in x.merged_adapters]
        broken = [index for index, (layer, name) in enumerate(pending) if not self.add(layer, name, 1, dry_run=True)]
        if pending:
            request = Request(Kind.WRITE, self.what, "safe_merge", amount=min(broken, default=len(pending)))
            first = min(transfer.channel_of(self.plain[layers[0]]).ask(request).amounts)
            if first < len(pending):
                raise ValueError(
                    f"NaNs detected in the merged weights. The adapter {pending[first][1]} seems to be broken"
                )

    def _fetch_from(self, first: Any, params: list[Tensor]) -> None:
        """Get the factors of as many layers as fit into a fraction of the largest weight."""
        layers, room = list(self.plain), max(weight.ds_numel for weight in self.plain.values()) * 3 // 5
        batch = list(params)
        for layer in layers[layers.index(first) :]:
            for param in (param for name in self.adapters(layer) for param in _factors_of(layer, name)):
                room -= param.ds_numel if shards.is_partitioned(param) else param.numel()
                batch.append(param)
            if room < 0:
                break
        self._factors.clear()
        _share_ordinary(batch, self.plain[first], self.what)
        self._factors = dict(zip(map(id, batch), reads.read(batch, self.what), strict=True))


@contextmanager
def job(root: nn.Module, verb: str, names: Sequence[str] | None = None, safe: bool = False) -> Iterator[_Job | None]:
    """Around a merge or unmerge of every layer in `root`. Yields None if there is nothing for the plugin to do."""
    if running := getattr(_current, "job", None):
        yield running
        return
    layers = [module for module in shards.modules_under([root]) if isinstance(module, BaseTunerLayer)]
    params = writes.uncommitted(shards.partitioned_in(layers))
    if not params:
        yield None
        return
    for layer in layers:
        create.refuse_attention(layer.get_base_layer())
    what = f"{verb} the adapter of {type(root).__name__}"
    writes.refuse_quantized(params, what)
    with writes.writing(params, what) as agreed, torch.no_grad():
        running = _Job(root, layers, what, agreed, None if isinstance(names, str) else names, safe)
        if safe:
            running.verify(list(running.plain))
        # onload_layer searches every module's subtree for accelerate's offloading, which ZeRO-3 rules out. That takes
        # about as long as the arithmetic.
        with replaced(_current, "job", running), replaced(tuners_utils, "onload_layer", nullcontext):
            yield running


def merge_layer(layer: Any, names: list[str] | None, safe: bool, stock: Callable[[], None]) -> None:
    with job(layer, "merging", names, safe) as running:
        if running and layer in running.plain:
            for name in check_adapters_to_merge(layer, names):
                if _factors_of(layer, name):
                    running.add(layer, name, 1)
                    layer.merged_adapters.append(name)
        else:
            _on_whole_layer(layer, running, stock)


def unmerge_layer(layer: Any, stock: Callable[[], None]) -> None:
    if not layer.merged:
        return stock()
    with job(layer, "unmerging") as running:
        if running and layer in running.plain:
            while layer.merged_adapters:
                running.add(layer, layer.merged_adapters[-1], -1)
                layer.merged_adapters.pop()
        else:
            _on_whole_layer(layer, running, stock)
    return None


def correct_tying(model: Any) -> None:
    """PEFT tells whether the head is still tied by `data_ptr()`, which all placeholders share. 0.14 does not look."""
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False) or not shards.partitioned_in(model):
        return
    try:
        tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    except (AttributeError, NotImplementedError):
        return
    if tables[0] is not tables[1] and len({id(getattr(table, "ds_tensor", table)) for table in tables}) > 1:
        model.config.tie_word_embeddings = False


def is_plain_lora(layer: Any) -> bool:
    if type(layer) not in (lora.Linear, lora.Embedding):
        return False
    if getattr(layer, "lora_variant", None) or any(layer.use_dora.values()) or any(layer.lora_bias.values()):
        return False
    weight = _weight_of(layer)
    if type(weight) is not nn.Parameter or not shards.is_partitioned(weight) or shards.oddity(weight):
        return False
    return len(weight.ds_shape) == 2 and weight.dtype == weight.ds_tensor.dtype and bool(writes.uncommitted([weight]))


def _weight_of(layer: Any) -> Any:
    return layer.get_base_layer()._parameters.get("weight")


def _factors_of(layer: Any, name: str) -> list[Tensor]:
    """A and B. Read from `_parameters`, since inside a forward an attribute would gather them."""
    modules = layer._modules
    if name in modules["lora_A"]._modules:
        return [modules[factor]._modules[name]._parameters.get("weight") for factor in ("lora_A", "lora_B")]
    if name in modules["lora_embedding_A"]._parameters:
        return [modules[factor]._parameters.get(name) for factor in ("lora_embedding_A", "lora_embedding_B")]
    return []


def _share_ordinary(params: Sequence[Tensor], anchor: Tensor, what: str) -> None:
    """A fresh adapter differs by rank until an engine broadcasts it. Do the same, or each shard would get another."""
    channel = transfer.channel_of(anchor)
    with channel.watched(what):
        transfer.broadcast([param for param in params if not shards.is_partitioned(param)], 0, channel)


def _on_whole_layer(layer: Any, running: _Job | None, stock: Callable[[], None]) -> None:
    params = writes.uncommitted(shards.partitioned_in(layer)) if running else []
    if not running or not params:
        return stock()
    what = f"{running.what} at {running.labels.get(layer) or type(layer).__name__}"
    if running.agreed:
        _share_ordinary(list(layer.parameters()), params[0], what)
    merged = list(layer.merged_adapters)
    try:
        with writes.editing(params, what, agreed=running.agreed), _same_parameters(layer):
            stock()
    except Exception:
        layer.merged_adapters = merged  # The weights are as they were.
        raise
    return None


@contextmanager
def _same_parameters(layer: nn.Module) -> Iterator[None]:
    """Some tuners assign a new weight instead of changing the old one, which would leave it whole on every rank."""
    slots = [(m, name, p) for m in layer.modules() for name, p in m._parameters.items() if shards.is_partitioned(p)]
    yield
    for module, name, param in slots:
        current = vars(module).get(name, module._parameters.get(name))
        if isinstance(current, Tensor) and not shards.is_partitioned(current) and current.shape == param.ds_shape:
            param.data = current.detach().to(param.dtype)
            vars(module).pop(name, None)
            module._parameters[name] = param
