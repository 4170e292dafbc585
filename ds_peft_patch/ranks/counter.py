"""Where a rank is in its sequence of collectives."""

from __future__ import annotations

import contextlib
from typing import Any

import torch.distributed as dist


class CollectiveCounter:
    """Counts the collectives that this rank has entered on all groups of exactly these ranks.

    DeepSpeed works on clones of the world group too, so one group's number is not enough.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = set(ranks)
        self._counts: dict[str, int] = {}  # by name, so that a destroyed group keeps its count
        self.point_to_point = 0  # gloo numbers sends and receives too, which only some ranks take part in
        self.new_groups = 0

    def covers(self, group: dist.ProcessGroup) -> bool:
        return dist.distributed_c10d._world.pg_group_ranks.get(group, {}).keys() == self._ranks

    def read(self) -> int:
        for group in list(dist.distributed_c10d._world.pg_group_ranks):
            if self.covers(group):
                self._counts[group.group_name] = sum(map(_count, _backends(group)))
        return sum(self._counts.values()) + self.new_groups - self.point_to_point


def _backends(group: dist.ProcessGroup) -> set[Any]:
    """A group of "cpu:gloo,cuda:nccl" has two. Its own count is of one of them, or before torch 2.7 an error."""
    return {group._get_backend(device) for device in group._device_types}


def _count(backend: Any) -> int:
    with contextlib.suppress(RuntimeError):  # Not every backend counts; waits then end by the clock.
        return backend._get_sequence_number_for_group()
    return 0
