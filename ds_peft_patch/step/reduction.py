"""Averaging whole gradients over the ranks, into the buffers that DeepSpeed's step and accessors read."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ds_peft_patch.activity import label
from ds_peft_patch.ranks.channel import Channel
from ds_peft_patch.upstream import Optimizer
from ds_peft_patch.weights import Weight, placeholders, streams, transfer, weight_of
from ds_peft_patch.wrapping import replaced

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"
_REDUCE, _PARTITIONS = f"{_PRIVATE}reduce_and_partition_ipg_grads", f"{_PRIVATE}param_id_to_grad_partition"
_NEEDED = (_REDUCE, _PARTITIONS, "reduce_independent_p_g_buckets_and_remove_grads", "grad_partitions_flat_buffer")
_PIECE = 1 << 17  # DeepSpeed takes the norm of a copy in float64, so it is given the gradients in pieces.


def unknown_layout(optimizer: Optimizer) -> str:
    lost = [name for name in _NEEDED if not hasattr(optimizer, name)]
    return f"this DeepSpeed's optimizer has no {lost[0]}" if lost else ""


class _Batch(NamedTuple):
    """Weights whose gradients are reduced in one collective."""

    weights: list[Weight]
    in_rows: list[bool]  # for each, whether every rank has as many whole rows of it
    firsts: list[Weight]  # of each run of neighbours in DeepSpeed's buffer
    widths: list[int]  # of those runs


class Reducer:
    """A bucket is reduced as one flat tensor. DeepSpeed's own code does it where the config asks for more."""

    def __init__(self, optimizer: Optimizer, channel: Channel) -> None:
        self._optimizer, self._channel = optimizer, channel
        self._in_flight: Callable[[], None] | None = None
        self.lay_out()

    def lay_out(self) -> None:
        optimizer = self._optimizer
        self.late: dict[int, Tensor] = {}  # the shards of weights that the optimizer has no place for yet
        weights = [weight for group in optimizer.fp16_groups for weight in map(weight_of, group) if weight]
        self.trained = {weight.id: weight for weight in weights}
        offsets = itertools.accumulate((weight.shard_numel for weight in weights), initial=0)
        self._offsets = dict(zip(self.trained, offsets, strict=False))
        self._with_values = {weight.id for weight in weights if weight.span[0] < weight.numel}
        self._unpublished = set(self.trained)  # An offloaded optimizer reads a second buffer, which lacks these.
        self._batches = functools.lru_cache(maxsize=1024)(self._cut)  # Most steps repeat the last one's.
        self.is_flat = _is_simple(optimizer) and len({weight.dtype for weight in weights}) == 1

    def shards(self) -> Mapping[int, Tensor]:
        """By weight id, in the same order on all ranks."""
        partitions = getattr(self._optimizer, _PARTITIONS)
        return partitions | self.late if self.late else partitions

    def buffers(self) -> list[Tensor]:
        """The memory behind `shards`."""
        optimizer = self._optimizer
        by_dtype = getattr(optimizer, "grad_partitions_flat_buffers", {None: optimizer.grad_partitions_flat_buffer})
        return [*by_dtype.values(), *self.late.values()]

    def restart(self) -> None:
        self.late.clear()
        for buffer in self.buffers():
            buffer.zero_()
        self._unpublished = set(self.trained)

    def make_room(self, weight: Weight) -> None:
        if weight.id not in self.trained and weight.id not in self.late:
            self.late[weight.id] = self._optimizer.grad_partitions_flat_buffer.new_zeros(weight.shard_numel)

    def reduce(self, gradients: dict[Weight, Tensor]) -> None:
        """Start to add their averages to the shards. It empties `gradients`, so that their memory goes early."""
        self._keep_adding()
        with label("reduce"), placeholders(), torch.no_grad():
            for batch in self._batches(tuple(gradients), self._optimizer.reduce_bucket_size):
                self._start(batch, list(map(gradients.pop, batch.weights)))
            if gradients:
                self._through_deepspeed(gradients)

    def finish(self) -> None:
        """From here on, the current stream and the host find the shards complete."""
        self._land()
        self._keep_adding()
        if not self.is_flat and (stream := self._optimizer.reduce_and_partition_stream):
            stream.synchronize()

    def abandon(self) -> None:
        """After an error, without waiting for a rank that may never join."""
        self._in_flight = None

    def note_change(self, ids: Collection[int]) -> None:
        """Call after writing to shards. Given zeros to add, DeepSpeed takes them to an offloaded optimizer."""
        optimizer = self._optimizer
        if not optimizer.offload_optimizer or not (
            weights := [self.trained[key] for key in ids if key in self.trained]
        ):
            return
        self._keep_adding()
        zeros = weights[0].data.new_zeros(max(weight.shard_numel for weight in weights), device=weights[0].rank_device)
        with placeholders(), torch.no_grad(), _at_boundary(optimizer):
            for batch in transfer.batches(((w, w.numel) for w in weights), optimizer.reduce_bucket_size):
                for weight in batch:
                    weight.param.grad = torch.empty_like(weight.param)
                optimizer.partition_grads([w.param for w in batch], [zeros[: w.shard_numel] for w in batch])
        if optimizer.reduce_and_partition_stream:
            streams.accelerator().current_stream(weights[0].rank_device).synchronize()
        self._unpublished.difference_update(ids)

    def note_set(self, weight: Weight) -> None:
        """After one of DeepSpeed's setters, which under offload write only to the second buffer."""
        if self._optimizer.offload_optimizer and weight.param.requires_grad:
            self.shards()[weight.id].copy_(self._optimizer.get_local_fp32_grad_for_param(weight.param))
            self._unpublished.discard(weight.id)

    def hand_over(self) -> None:
        """Before DeepSpeed's step."""
        optimizer = self._optimizer
        self.note_change(sorted(self._unpublished))
        self._keep_adding()
        if stream := optimizer.reduce_and_partition_stream:  # The check for an overflow reads the shards on it.
            stream.wait_stream(streams.accelerator().current_stream(stream.device))
        start, shards = 0, self.shards()
        for index, group in enumerate([] if optimizer.offload_optimizer else optimizer.fp16_groups):
            if not self.is_flat:
                optimizer.averaged_gradients[index] = [shards[param.ds_id] for param in group]
                continue
            # It pairs the pieces with the parameters. It joins two or more in a copy, which it then unscales.
            size = optimizer.fp16_partitioned_groups_flat_numel[index]
            pieces = min(len(group), 2 + size // _PIECE)
            optimizer.averaged_gradients[index] = optimizer.grad_partitions_flat_buffer[start : start + size].chunk(
                pieces
            )
            start += size

    def _keep_adding(self) -> None:
        """DeepSpeed would overwrite or zero the shards that it takes to be from an earlier step."""
        optimizer = self._optimizer
        optimizer.micro_step_id = max(optimizer.micro_step_id, 1)
        if len(written := vars(optimizer).get("_offload_boundary_param_ids", self._with_values)) < len(
            self._with_values
        ):
            written.update(self._with_values)

    def _cut(self, weights: Sequence[Weight], limit: int) -> list[_Batch]:
        """Those that are not left to DeepSpeed, in the order of its buffer."""
        ours = [weight for weight in weights if self.is_flat or weight.id not in self.trained]
        ours.sort(key=lambda weight: self._offsets.get(weight.id, -weight.id))
        batches, ranks = [], self._channel.size
        for part in transfer.batches(((weight, weight.shard_numel * ranks) for weight in ours), limit):
            batches.append(batch := _Batch(part, [bool(w.shape) and not w.shape[0] % ranks for w in part], [], []))
            end = None
            for weight in part:
                if (start := self._offsets.get(weight.id)) is None or start != end:
                    batch.firsts.append(weight)
                    batch.widths.append(0)
                batch.widths[-1] += weight.shard_numel
                end = None if start is None else start + weight.shard_numel
        return batches

    def _start(self, batch: _Batch, gradients: list[Tensor]) -> None:
        self._land()  # It frees DeepSpeed's bucket.
        channel, rows = self._channel, self._pack(batch, gradients)
        gradients.clear()
        # Dividing the sum spares a pass. By a power of two that gives the same bits, but the sum may overflow fp16.
        factor = 1 / channel.size
        if channel.size.bit_count() > 1 or (channel.size > 1 and torch.float16 in (rows.dtype, self._optimizer.dtype)):
            rows, factor = rows.div_(channel.size), 1
        received, works = rows[channel.rank : channel.rank + 1], []
        if channel.size > 1 and rows.is_cpu:  # gloo's reduce-scatter is an all-reduce of a copy.
            received = torch.empty_like(rows)
            works = [channel.group.alltoall_base(received, rows, [], [])]
        elif channel.size > 1:
            works = [channel.group._reduce_scatter_base(received[0], rows.view(-1))]

        def land() -> None:
            with channel.watched("reducing gradients"):
                transfer.finish(works, channel, rows.device)
            self._add(batch, received.sum(0) if len(received) > 2 else functools.reduce(Tensor.add_, received), factor)

        self._in_flight = land

    def _land(self) -> None:
        land, self._in_flight = self._in_flight, None
        if land:
            land()

    def _pack(self, batch: _Batch, gradients: list[Tensor]) -> Tensor:
        """A row for each rank, with its shard of each gradient."""
        optimizer, ranks = self._optimizer, self._channel.size
        dtype, width = optimizer.communication_data_type, sum(batch.widths)
        if len(gradients) == 1 and gradients[0].numel() == ranks * width:
            return gradients[0].to(dtype).reshape(ranks, width)
        bucket = _bucket(optimizer) if self.is_flat else None
        if bucket is None or bucket.dtype != dtype or len(bucket) < ranks * width:
            bucket = gradients[0].new_empty(ranks * width, dtype=dtype)
        parts = [grad if even else grad.reshape(-1) for grad, even in zip(gradients, batch.in_rows, strict=True)]
        return torch._chunk_cat(parts, 0, ranks, out=bucket[: ranks * width].view(ranks, width))

    def _add(self, batch: _Batch, row: Tensor, factor: float) -> None:
        flat = self._optimizer.grad_partitions_flat_buffer
        for first, width, part in zip(batch.firsts, batch.widths, row.split(batch.widths), strict=True):
            self.make_room(first)
            start = self._offsets.get(first.id)
            target = self.late[first.id] if start is None else flat[start : start + width]
            target.add_(part.to(target.device), alpha=factor)

    def _through_deepspeed(self, gradients: dict[Weight, Tensor]) -> None:
        optimizer, ids = self._optimizer, [weight.id for weight in gradients]
        for weight in list(gradients):
            param = weight.param
            # TiledMLP marks a gradient as not ready until its last tile, and DeepSpeed would drop it.
            with replaced(param, "ds_grad_is_ready", True):
                param.grad = torch.empty_like(param)  # torch refuses a full-size .grad on a placeholder, but not this.
                param.grad.data = gradients.pop(weight)
                optimizer.reduce_independent_p_g_buckets_and_remove_grads(param)
        for arguments in [(dtype,) for dtype in sorted(getattr(optimizer, "ipg_buckets", ()), key=str)] or [()]:
            getattr(optimizer, _REDUCE)(*arguments)
        boundary = optimizer.is_gradient_accumulation_boundary
        if boundary() if callable(boundary) else boundary:
            self._unpublished.difference_update(ids)
        else:
            self._unpublished.update(ids)


def discard_unreduced(optimizer: Optimizer) -> None:
    streams.join(getattr(optimizer, "reduce_and_partition_stream", None))  # It may still be reading them.
    with placeholders():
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


def holds_gradients(optimizer: Optimizer) -> bool:
    """Whether DeepSpeed has reduced any since its last step."""
    return bool(vars(optimizer).get("_offload_boundary_param_ids") or optimizer.micro_step_id > 0)


def _is_simple(optimizer: Optimizer) -> bool:
    special = ("offload_optimizer", "all2all_process_group", "use_muon", "torch_autocast_gradscaler")
    if any(getattr(optimizer, name, None) for name in special) or optimizer.gradient_predivide_factor != 1:
        return False
    buckets = getattr(optimizer, "ipg_buckets", [optimizer.communication_data_type])
    return list(buckets) == [optimizer.communication_data_type] and optimizer.sequence_parallel_size == 1


def _bucket(optimizer: Optimizer) -> Tensor | None:
    """DeepSpeed's memory for `reduce_bucket_size` values."""
    if buckets := getattr(optimizer, "ipg_buckets", None):
        return buckets[optimizer.communication_data_type].buffer
    return getattr(optimizer, f"{_PRIVATE}ipg_bucket_flat_buffer", None)


@contextmanager
def _at_boundary(optimizer: Optimizer) -> Iterator[None]:
    """As in the last backward before a step."""
    name, swapper = "is_gradient_accumulation_boundary", optimizer.optimizer_swapper
    with replaced(optimizer, name, (lambda: True) if callable(getattr(optimizer, name, None)) else True):
        if swapper:
            swapper.pre_backward()
        yield
        if swapper:
            swapper.post_backward()
