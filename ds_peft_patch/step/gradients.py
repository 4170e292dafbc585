"""The gradients that DeepSpeed's hooks cannot reduce: those that only some ranks have, or from outside a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ds_peft_patch.errors import UnsupportedError, warn_once
from ds_peft_patch.upstream import DeepSpeedEngine, Optimizer
from ds_peft_patch.weights import Weight, placeholders, streams, transfer
from ds_peft_patch.wrapping import T, replaced

if TYPE_CHECKING:
    from ds_peft_patch.step.engine import Engine

_REDUCE = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
_NEEDED = (_REDUCE, "reduce_independent_p_g_buckets_and_remove_grads", "fp16_groups", "grad_partitions_flat_buffer")
_MORE, _DONE, _DONE_WITHOUT_GRAPH = range(3)


def unknown_layout(optimizer: Optimizer) -> str:
    """Why the queue cannot work with this optimizer, or "". An inference engine has no gradients to queue."""
    if not hasattr(optimizer, "parameter_offload"):
        return ""
    lost = [name for name in _NEEDED if not hasattr(optimizer, name)]
    return f"this DeepSpeed's optimizer has no {lost[0]}" if lost else ""


class GradientQueue:
    """In lockstep: all ranks reduce the same parameters in the same order, whichever modules each has run."""

    def __init__(self, optimizer: Optimizer, first: Weight) -> None:
        self.channel, self._optimizer = transfer.channel_of(first), optimizer
        self._name, self._device = first.id, first.rank_device
        self._trained = {param.ds_id: param for group in getattr(optimizer, "fp16_groups", ()) for param in group}
        self._waiting: dict[int, Tensor] = {}
        self._elements = 0
        self._reduced: set[int] = set()
        self._has_graph = True

    def with_graph(self, loss: Tensor, deepspeed: DeepSpeedEngine) -> Tensor:
        """A rank that skipped every trainable module has a loss without a graph, and must still take part."""
        self._has_graph = loss.requires_grad
        if loss.requires_grad:
            return loss
        loss = loss.detach().requires_grad_().clone()
        if hasattr(deepspeed, "_backward_post_hook"):  # From 0.18.3, a hook on the model's output runs the prologue.
            loss.register_hook(lambda _: deepspeed._backward_prologue())
        return loss

    def add(self, param: nn.Parameter) -> None:
        self._take(param)
        if self._elements >= self._optimizer.reduce_bucket_size:
            self._flush(_MORE)

    def finish(self, epilogue: Callable[[], T]) -> T:
        """At the end of backward: keep reducing with the others until they have finished too."""
        for param in self._trained.values():
            self._take(param)  # A leaf module's hook may have run before these were ready, or not at all.
        while not self._flush(_DONE if self._has_graph else _DONE_WITHOUT_GRAPH):
            pass
        with self.channel.agreed():
            if _overwrites_at_first(self._optimizer) and self._optimizer.offload_optimizer:
                # There, only what is reduced in the last backward reaches the CPU; the rest would be a stale gradient.
                self._reduce(sorted(set(self._trained) - self._reduced))
            self._reduced.clear()
            self._has_graph = True
            return epilogue()

    def clear(self) -> None:
        self._waiting.clear()
        self._reduced.clear()
        self._elements, self._has_graph = 0, True

    def _take(self, param: nn.Parameter) -> None:
        with placeholders():
            grad, param.grad = param.grad, None
        if grad is not None and grad.numel() == param.ds_numel:
            self.put(param, grad)

    def put(self, param: nn.Parameter, grad: Tensor) -> None:
        if param.ds_id in self._waiting:
            self._waiting[param.ds_id].add_(grad)
        else:
            self._waiting[param.ds_id] = grad
            self._elements += grad.numel()

    def _flush(self, progress: int) -> bool:
        """Reduce what any rank has queued. True if backward has ended on all ranks."""
        reply = self.channel.reduce(
            "reducing gradients at the end of backward",
            ("flush", self._name),
            ready=sorted(self._waiting),
            amount=progress,
            optional=progress == _MORE,  # Mid-backward, a peer may be in a collective of the model's own.
        )
        if not reply.agreed:
            return False
        if set(reply.amounts) == {_DONE_WITHOUT_GRAPH}:
            warn_once("no rank's loss requires grad, so this step trains nothing. Is the whole model frozen?")
        with self.channel.agreed():
            self._reduce(sorted({ds_id for ids in reply.notes.values() for ds_id in ids}))
        return _MORE not in reply.amounts

    def _reduce(self, ids: list[int]) -> None:
        _accumulate_from_zero(self._optimizer)
        for ds_id in ids:
            param = self._trained[ds_id]
            grad = self._waiting.pop(ds_id, None)
            if grad is None:
                grad = param.new_zeros(param.ds_shape, device=self._device)
            self._take(param)
            _add_to_bucket(self._optimizer, param, grad)
        self._reduced.update(ids)
        self._elements = sum(grad.numel() for grad in self._waiting.values())
        _reduce_buckets(self._optimizer)


def expect_outside(engine: Engine, optimizer: Optimizer) -> None:
    """A weight that is also used outside its module is reduced twice."""
    if engine.used_outside and hasattr(optimizer, "micro_step_id"):
        _accumulate_from_zero(optimizer)


def reduce_outside(engine: Engine, optimizer: Optimizer) -> None:
    """The gradients of weights that were used outside their modules: in a penalty, or a chunked or fused loss."""
    waiting, engine.outside = engine.outside, {}
    while waiting and engine.lockstep:
        weight, grad = waiting.popitem()
        engine.lockstep.put(weight.param, grad)
    for channel, weights in transfer.by_channel(sorted(waiting, key=lambda weight: weight.id)).items():
        what = "reducing the gradients of weights that the loss uses directly"
        channel.reduce(what, ("outside", [weight.id for weight in weights]))
        with channel.agreed(), placeholders():
            _reduce_buckets(optimizer)  # They may hold the same weights' other gradients.
            for weight in weights:
                _add_to_bucket(optimizer, weight.param, waiting.pop(weight))


def refuse_stray(engine: Engine) -> None:
    if engine.outside:
        engine.outside = {}
        raise UnsupportedError(
            "partitioned weights have gradients from a backward() that the engine took no part in.\n"
            "Add that term to the loss that goes to engine.backward."
        )


def _accumulate_from_zero(optimizer: Optimizer) -> None:
    """On 0.16 a window's first backward overwrites where later ones add. Call this before its first reduction if a
    parameter may be reduced twice or never."""
    if _overwrites_at_first(optimizer) and optimizer.micro_step_id == 0:
        optimizer.grad_partitions_flat_buffer.zero_()
        optimizer.micro_step_id = 1


@torch.no_grad()
def _add_to_bucket(optimizer: Optimizer, param: nn.Parameter, grad: Tensor) -> None:
    # TiledMLP marks a gradient as not ready until its last tile, and DeepSpeed would drop it.
    with placeholders(), replaced(param, "ds_grad_is_ready", True):
        param.grad = torch.empty_like(param)  # torch refuses a full-size .grad on a placeholder, but not this.
        param.grad.data = grad
        optimizer.reduce_independent_p_g_buckets_and_remove_grads(param)


@torch.no_grad()
def _reduce_buckets(optimizer: Optimizer) -> None:
    for arguments in [(dtype,) for dtype in sorted(getattr(optimizer, "ipg_buckets", ()), key=str)] or [()]:
        getattr(optimizer, _REDUCE)(*arguments)


def discard_unreduced(optimizer: Optimizer) -> None:
    streams.join(getattr(optimizer, "reduce_and_partition_stream", None))  # It may still be reading them.
    for param in [param for group in getattr(optimizer, "fp16_groups", ()) for param in group]:
        param.grad = None
    for bucket in getattr(optimizer, "ipg_buckets", {}).values():
        bucket.params.clear()
        bucket.elements = 0
    getattr(optimizer, "params_in_ipg_bucket", []).clear()  # 0.16


def discard_reduced(optimizer: Optimizer) -> None:
    if stream := optimizer.reduce_and_partition_stream:  # With offload it writes to the host's memory.
        stream.synchronize()
    optimizer.zero_grad()
    optimizer.grad_partitions_flat_buffer.zero_()
    if hooks := getattr(optimizer, "_backward_hook_state", None):  # not in 0.16
        hooks.backward_active_depth = 0
        hooks.reset_for_new_step()


def _overwrites_at_first(optimizer: Optimizer) -> bool:
    return not hasattr(optimizer, "_fill_missing_grad_partitions")
