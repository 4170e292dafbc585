"""The way of an engine's gradients from autograd to the shards, whichever modules each rank has run.

Whole gradients wait in a queue. In a round the ranks tell each other what they have, and all reduce what any has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, auto

import torch
import torch.distributed as dist
from torch import Tensor

from ds_peft_patch.errors import warn_once
from ds_peft_patch.ranks.threads import warn_at_line
from ds_peft_patch.step import reduction
from ds_peft_patch.step.accumulation import Accumulation, Drop
from ds_peft_patch.upstream import DeepSpeedEngine, Optimizer
from ds_peft_patch.weights import Weight, Weights, streams, transfer, weights_among


class _Progress(IntEnum):
    MORE = auto()
    DONE = auto()
    DONE_WITHOUT_GRAPH = auto()


def obstacle(deepspeed: DeepSpeedEngine) -> str:
    """Why DeepSpeed's own hooks must reduce this engine's gradients, or ""."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

    optimizer, kind = deepspeed.optimizer, type(deepspeed.optimizer)
    if kind.step is not Stage3.step or kind.partition_grads is not Stage3.partition_grads:
        return f"{kind.__name__} has a step of its own"
    if getattr(deepspeed, "zenflow", False) or getattr(deepspeed, "is_deepcompile_enabled", bool)():
        return "ZenFlow and DeepCompile schedule their own communication"
    weights = weights_among(param for group in optimizer.fp16_groups for param in group)
    sizes = {optimizer.dp_process_group.size(), *(weight.group.size() for weight in weights)}
    if sizes != {dist.get_world_size()} or deepspeed.has_moe_layers:
        return "the model uses tensor, pipeline or expert parallelism"
    return reduction.unknown_layout(optimizer)


class Gradients:
    def __init__(self, optimizer: Optimizer, may_join: Callable[[Weight], bool]) -> None:
        """`may_join` tells the weights that the optimizer would take in if they got a gradient."""
        first = weights_among(optimizer.fp16_groups[0])[0]
        self.channel, self._optimizer, self._name = transfer.channel_of(first), optimizer, first.id
        self.reducer = reduction.Reducer(optimizer, self.channel)
        self.accumulation = Accumulation(optimizer, self.reducer)
        self.is_open = False  # whether gradients have come since the ranks last finished reducing
        self._may_join = may_join
        self._waiting: dict[int, Tensor] = {}
        self._elements, self._has_graph = 0, True
        if reduction.holds_gradients(optimizer):  # The plugin has come on in the middle of an accumulation.
            self.accumulation.is_spent, self.accumulation.present = False, set(self.reducer.trained)
        handles = [*optimizer._grad_acc_hooks, *optimizer._leaf_module_hooks]
        tables = [(handle.hooks_dict_ref() or {}, handle.id) for handle in handles]
        self._their_hooks = [(table, key, table.pop(key)) for table, key in tables if key in table]

    def close(self) -> None:
        """Leave the next backward to DeepSpeed's hooks."""
        for table, key, hook in self._their_hooks:
            table[key] = hook
        if not self.accumulation.is_spent:
            self.accumulation.settle([self.accumulation.note(None)], None)

    def takes(self, weight: Weight) -> bool:
        return weight.id in self.reducer.trained or self._may_join(weight)

    def with_graph(self, loss: Tensor, deepspeed: DeepSpeedEngine) -> Tensor:
        """A rank that skipped every trainable module has a loss without a graph, and must still take part."""
        self._has_graph = loss.requires_grad
        if loss.requires_grad:
            return loss
        loss = loss.detach().requires_grad_().clone()
        if hasattr(deepspeed, "_backward_post_hook"):  # From 0.18.3, a hook on the model's output runs the prologue.
            loss.register_hook(lambda _: deepspeed._backward_prologue())
        return loss

    def add(self, weight: Weight, grad: Tensor, driver: Optimizer | None) -> None:
        """`driver` is the optimizer of the engine whose backward is running. Another's has another loss scale."""
        self.is_open, limit, numel = True, self._optimizer.reduce_bucket_size, weight.numel
        grad = grad.to_dense() if grad.is_sparse else grad.detach() if grad.requires_grad else grad
        if driver is not None and driver is not self._optimizer:
            self.accumulation.drops_batches = True
            if driver.loss_scale != self._optimizer.loss_scale:
                grad = grad * (self._optimizer.loss_scale / driver.loss_scale)
        if weight.id in self._waiting:
            self._waiting[weight.id].add_(grad)
            return
        if self._elements + numel > limit and self._waiting:
            self._flush_bucket()
        self._waiting[weight.id] = grad
        self._elements += numel
        if numel >= limit:
            self._flush_bucket()

    def finish(self, *, optional: bool) -> None:
        """At the end of a backward: keep reducing with the others until they have finished too."""
        progress = _Progress.DONE if self._has_graph else _Progress.DONE_WITHOUT_GRAPH
        self.is_open, self._has_graph = False, True
        while _Progress.MORE in (amounts := self._flush(progress, optional=optional)):
            pass
        if set(amounts) == {_Progress.DONE_WITHOUT_GRAPH}:
            warn_once("no rank's loss requires grad, so this step trains nothing. Is the whole model frozen?")
        with streams.changing_shards():
            self.reducer.finish()

    def before_step(self) -> None:
        self._round("in the optimizer step", "step")
        self.reducer.finish()

    def abandon(self) -> None:
        """After a backward has failed."""
        self._waiting.clear()
        self._elements, self._has_graph, self.is_open = 0, True, False
        self.reducer.abandon()

    @property
    def are_shown(self) -> bool:
        return self.accumulation.in_batch or bool(self._waiting)

    def show(self, weight: Weight) -> Tensor | None:
        if self._waiting or self.is_open:
            self.finish(optional=False)
        return self.accumulation.show(weight)

    def drop(self, weights: Sequence[Weight], drop: Drop, *, to_none: bool = True) -> None:
        self._unqueue(weights)
        self.accumulation.drop(weights, drop, to_none=to_none)

    def assign(self, weight: Weight, value: Tensor) -> None:
        """`p.grad = value`. Where the ranks' values differ, as those of `torch.autograd.grad` do, it is their mean."""
        what, channel = "assigning to a partitioned weight's grad", self.channel
        self._unqueue([weight])
        if not self._round(what, ("assign", weight.id), optional=True, assigned=weight):
            return warn_at_line(f"only some ranks are {what}, so that is dropped. Make it on every rank.")
        factor = self.accumulation.scale / channel.size
        mean = value.to(weight.rank_device, torch.promote_types(value.dtype, torch.float32)).reshape(-1) * factor
        with channel.agreed(), channel.watched(what), streams.changing_shards():
            self.reducer.finish()
            self.accumulation.expect([weight.id])
            self.reducer.make_room(weight)
            transfer.finish([channel.group.allreduce([mean])], channel, mean.device)
            shard, (start, stop) = self.reducer.shards()[weight.id], weight.span
            shard[: stop - start].add_(mean[start:stop].to(shard.device))
            self.reducer.note_change([weight.id])
        return None

    def _unqueue(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if self._waiting.pop(weight.id, None) is not None:
                self._elements -= weight.numel

    def _flush_bucket(self) -> None:
        if not getattr(self._optimizer, "_coalesce_grad_reduction", False):
            self._flush(_Progress.MORE, optional=True)  # A peer may be in a collective of the model's own.

    def _flush(self, progress: _Progress, *, optional: bool) -> list[int]:
        return self._round("reducing gradients at the end of backward", "flush", progress, optional=optional)

    def _round(
        self, what: str, key: object, amount: int = 0, *, optional: bool = False, assigned: Weight | None = None
    ) -> list[int]:
        """Reduce what any rank has queued. Returns each rank's `amount`, or nothing if they are elsewhere."""
        note = [sorted(self._waiting), self.accumulation.note(assigned)]
        reply = self.channel.reduce(what, (key, self._name), note=note, amount=amount, optional=optional)
        if not reply.agreed:
            return []
        ids = sorted({key for ready, _ in reply.notes.values() for key in ready})
        with self.channel.agreed(), streams.changing_shards():
            if self.accumulation.edits() or not self.accumulation.in_batch:
                self.reducer.finish()
            self.accumulation.settle([edits for _, edits in reply.notes.values()], assigned)
            self.accumulation.expect(ids)
            self.reducer.reduce(self._take(ids))
        return reply.amounts

    def _take(self, ids: Iterable[int]) -> dict[Weight, Tensor]:
        """With zeros for the modules that this rank has not run."""
        waiting, self._waiting, self._elements = self._waiting, {}, 0
        return {
            weight: waiting[weight.id] if weight.id in waiting else _zeros(weight)
            for weight in map(Weights.current.by_id.__getitem__, ids)
        }


def _zeros(weight: Weight) -> Tensor:
    return weight.data.new_zeros(weight.shape, device=weight.rank_device)
