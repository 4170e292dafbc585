"""Merging and unmerging. PEFT would add an empty delta to an empty weight, and return the untrained model.

Any tuner: hold one layer whole and let PEFT do its own arithmetic. Plain LoRA: gather only A and B, and add this
rank's rows of their product to its shard.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from peft.tuners import lora, tuners_utils
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn

from ds_peft_patch import activity
from ds_peft_patch.integrations.peft import four_bit
from ds_peft_patch.integrations.peft.members import INJECT, TUNER, refuse_attention
from ds_peft_patch.patches import PEFT_MERGE
from ds_peft_patch.ranks.threads import ThreadState
from ds_peft_patch.weights import (
    Hold,
    Weight,
    first_weight,
    gather,
    modules_under,
    transfer,
    weight_of,
    weights_in,
    write,
)
from ds_peft_patch.weights.product import add_product
from ds_peft_patch.weights.weight import untracked
from ds_peft_patch.wrapping import Call, T, replaced

_LAYER = "peft:tuners.tuners_utils.BaseTunerLayer"


class MergeJob:
    """One merge or unmerge of one or more layers, on which the ranks agree once."""

    def __init__(
        self,
        root: nn.Module,
        layers: Sequence[BaseTunerLayer],
        what: str,
        agreed: bool,
        names: Sequence[str] | None,
        safe: bool,
    ) -> None:
        self.what, self.agreed = what, agreed
        self.plain = {layer: weight for layer in layers if agreed and (weight := plain_lora_weight(layer))}
        self._root, self._names, self._safe = root, names, safe
        self._factors: dict[int, Tensor] = {}
        self.progress = activity.progress(what, "layer", layers)

    @functools.cached_property
    def labels(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self._root.named_modules()}

    def adapters(self, layer: BaseTunerLayer) -> list[str]:
        wanted = layer.active_adapters if self._names is None else self._names
        return [name for name in dict.fromkeys([*wanted, *layer.merged_adapters]) if _factors_of(layer, name)]

    def add(self, layer: BaseTunerLayer, name: str, sign: int, dry_run: bool = False) -> bool:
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
        return add_product(self.plain[layer], left, right, scale, round_first=rounds, dry_run=dry_run)

    def verify(self, layers: Sequence[BaseTunerLayer]) -> None:
        """`safe_merge`: a NaN shows in one rank's shard only, and every rank must refuse before any has written."""
        pending = [(x, name) for x in layers for name in self.adapters(x) if name not in x.merged_adapters]
        broken = [index for index, (layer, name) in enumerate(pending) if not self.add(layer, name, 1, dry_run=True)]
        if pending:
            channel = transfer.channel_of(self.plain[layers[0]])
            first = min(channel.write(self.what, "safe_merge", amount=min(broken, default=len(pending))).amounts)
            if first < len(pending):
                raise ValueError(
                    f"NaNs detected in the merged weights. The adapter {pending[first][1]} seems to be broken"
                )

    def _fetch_from(self, first: BaseTunerLayer, params: list[Tensor]) -> None:
        """Get the factors of as many layers as fit into a fraction of the largest weight."""
        layers, room = list(self.plain), max(weight.numel for weight in self.plain.values()) * 3 // 5
        batch = list(params)
        for layer in layers[layers.index(first) :]:
            for param in (param for name in self.adapters(layer) for param in _factors_of(layer, name)):
                room -= weight.numel if (weight := weight_of(param)) else param.numel()
                batch.append(param)
            if room < 0:
                break
        self._factors.clear()
        _share_ordinary(batch, self.plain[first], self.what)
        self._factors = dict(zip(map(id, batch), gather.values_of(batch, self.what), strict=True))


class _Merging(ThreadState):
    def __init__(self) -> None:
        self.job: MergeJob | None = None


_thread = _Merging()


@contextmanager
def _job(
    root: nn.Module, verb: str, names: Sequence[str] | None = None, safe: bool = False
) -> Iterator[MergeJob | None]:
    """Around a merge or unmerge of every layer in `root`. Yields None if there is nothing for the plugin to do."""
    if running := _thread.job:
        yield running
        return
    layers = [module for module in modules_under([root]) if isinstance(module, BaseTunerLayer)]
    layers = [layer for layer in layers if not _in_read_only_gather(layer)]
    weights = write.unstored(weights_in(layers))
    if not weights:
        yield None
        return
    for layer in layers:
        refuse_attention(layer.get_base_layer())
    what = f"{verb} the adapter of {type(root).__name__}"
    write.refuse_quantized([weight for weight in weights if not four_bit.is_one(weight)], what)
    with write.writing(weights, what) as agreed, torch.no_grad():
        running = MergeJob(root, layers, what, agreed, None if isinstance(names, str) else names, safe)
        if safe:
            running.verify(list(running.plain))
        # onload_layer searches every module's subtree for accelerate's offloading, which ZeRO-3 rules out. That takes
        # about as long as the arithmetic.
        no_search = replaced(tuners_utils, "onload_layer", nullcontext)
        with replaced(_thread, "job", running), no_search, running.progress:
            yield running
    activity.count("merges into shards" if verb == "merging" else "unmerges")


@PEFT_MERGE.wraps(f"{TUNER}.merge_and_unload", subclasses=INJECT)
@PEFT_MERGE.wraps(f"{TUNER}.merge_adapter", subclasses=INJECT)
def _merge_model(call: Call[T], tuner: BaseTuner, /) -> T:
    with _job(tuner.model, "merging", call.get("adapter_names"), bool(call.get("safe_merge"))):
        model = call()
    _correct_tying(model)
    return model


@PEFT_MERGE.wraps(f"{TUNER}.unmerge_adapter", subclasses=INJECT)
def _unmerge_model(call: Call[T], tuner: BaseTuner, /) -> T:
    with _job(tuner.model, "unmerging"):
        return call()


@PEFT_MERGE.wraps(f"{_LAYER}.merge", subclasses=INJECT)
def _merge_layer(call: Call[None], layer: BaseTunerLayer, /) -> None:
    if weights := _in_read_only_gather(layer):
        return _on_copies(call, layer, weights)
    names = call.get("adapter_names")
    with _job(layer, "merging", names, bool(call.get("safe_merge"))) as running:
        if running and layer in running.plain:
            for name in check_adapters_to_merge(layer, names):
                if _factors_of(layer, name):
                    running.add(layer, name, 1)
                    layer.merged_adapters.append(name)
        else:
            _on_whole_layer(call, layer, running)
        if running:
            running.progress.update()
    return None


@PEFT_MERGE.wraps(f"{_LAYER}.unmerge", subclasses=INJECT)
def _unmerge_layer(call: Call[None], layer: BaseTunerLayer, /) -> None:
    if weights := _in_read_only_gather(layer):
        return _on_copies(call, layer, weights)
    with _job(layer, "unmerging") if layer.merged else nullcontext() as running:
        if running and layer in running.plain:
            while layer.merged_adapters:
                running.add(layer, layer.merged_adapters[-1], -1)
                layer.merged_adapters.pop()
        else:
            _on_whole_layer(call, layer, running)
        if running:
            running.progress.update()
    return None


def plain_lora_weight(layer: BaseTunerLayer) -> Weight | None:
    """The base weight, if the layer's adapters can be added to its shards."""
    if type(layer) not in (lora.Linear, lora.Embedding):
        return None
    if getattr(layer, "lora_variant", None) or any(layer.use_dora.values()) or any(layer.lora_bias.values()):
        return None
    weight = weight_of(layer.get_base_layer()._parameters.get("weight"))
    if not weight or weight.kind is not nn.Parameter or not weight.is_plain or not write.unstored([weight]):
        return None
    return weight if len(weight.shape) == 2 and weight.dtype == weight.padded_shard.dtype else None


def _correct_tying(model: nn.Module | None) -> None:
    """Older releases of PEFT do not look whether the head is still tied, and the saved model would lose it."""
    if model is None or not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return
    try:
        tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    except (AttributeError, NotImplementedError):
        return
    table, head = map(weight_of, tables)
    if first_weight(model) and tables[0] is not tables[1] and not (table and head in (table.twins or ())):
        model.config.tie_word_embeddings = False


def _factors_of(layer: BaseTunerLayer, name: str) -> list[Tensor]:
    """A and B. Read from `_parameters`, since inside a forward an attribute would gather them."""
    modules = layer._modules
    if name in modules["lora_A"]._modules:
        return [modules[factor]._modules[name]._parameters.get("weight") for factor in ("lora_A", "lora_B")]
    if name in modules["lora_embedding_A"]._parameters:
        return [modules[factor]._parameters.get(name) for factor in ("lora_embedding_A", "lora_embedding_B")]
    return []


def _share_ordinary(params: Iterable[Tensor], anchor: Weight, what: str) -> None:
    """A fresh adapter differs by rank until an engine broadcasts it. Do the same, or each shard would get another."""
    transfer.broadcast([param for param in params if not weight_of(param)], 0, anchor, what)


def _in_read_only_gather(layer: BaseTunerLayer) -> list[Weight]:
    """The layer's weights, if the user has had DeepSpeed gather its base for reading."""
    if not (base := weights_in(layer.get_base_layer())) or not all(map(_is_only_read, base)):
        return []
    return [weight for weight in weights_in(layer) if weight.is_whole]


def _is_only_read(weight: Weight) -> bool:
    by_deepspeed = bool(weight.holds) and set(weight.holds) <= {Hold.CONTEXT, Hold.ALL_GATHER}
    return by_deepspeed and weight.is_whole and not weight.quantization


def _on_copies(call: Call[None], layer: BaseTunerLayer, weights: list[Weight]) -> None:
    """PEFT changes only the whole copies, which the gather's end stores if they still differ by a merge.

    TRL merges and unmerges like this in every step, and counts on the rounding errors being dropped.
    """
    base = weights_in(layer.get_base_layer())
    for weight in base:
        if not weight.merged:
            # With one rank the copy is the shard, and a persistent one may outlast the gather.
            lasts = weight.group.size() == 1 or weight.is_persistent
            weight.merged = set(layer.merged_adapters), weight.data if lasts else None
            weight.data = weight.data.clone() if lasts else weight.data
    with untracked(weights), _same_parameters(layer):
        call()
    for weight in base:
        if weight.merged and weight.merged[0] == set(layer.merged_adapters):
            (_, original), weight.merged = weight.merged, None
            weight.data = weight.data if original is None or weight.written else original


def _on_whole_layer(call: Call[None], layer: BaseTunerLayer, running: MergeJob | None) -> None:
    if not running or not (weights := write.unstored(weights_in(layer))):
        return call()
    what = f"{running.what} at {running.labels.get(layer) or type(layer).__name__}"
    packed = [weight for weight in weights if four_bit.is_one(weight)]
    if packed and not running.agreed:  # In this rank's own gather. New scales would not fit the others' shards.
        return call()
    if running.agreed:
        _share_ordinary(layer.parameters(), weights[0], what)
    merged = list(layer.merged_adapters)
    try:
        with (
            four_bit.keeping_scales(packed),
            write.editing(weights, what, agreed=running.agreed, requantizes=bool(packed)),
            _same_parameters(layer),
            four_bit.standing_in(layer, packed),
        ):
            return call()
    except Exception:
        layer.merged_adapters = merged  # The weights are as they were.
        raise


@contextmanager
def _same_parameters(layer: nn.Module) -> Iterator[None]:
    """Some tuners assign a new weight instead of changing the old one, which would leave it whole on every rank."""
    slots = [(m, name, w) for m in layer.modules() for name, param in m._parameters.items() if (w := weight_of(param))]
    yield
    for module, name, weight in slots:
        current = vars(module).get(name, module._parameters.get(name))
        if isinstance(current, Tensor) and not weight_of(current) and current.shape == weight.shape:
            weight.data = current.detach().to(weight.dtype)
            vars(module).pop(name, None)
            module._parameters[name] = weight.param
