"""Where a rank is in its sequence of collectives."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

Position = Sequence[dict[str, int]]  # by group: the collectives that a rank has entered, and those that it depends on


class CollectiveCounter:
    """Counts the collectives that this rank has entered on all groups of exactly these ranks.

    DeepSpeed works on clones of the world group too, so one group's number is not enough.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = set(ranks)
        # All by the group's name, so that a destroyed group keeps its count.
        self._counts: dict[str, int] = {}
        self._entering: dict[str, int] = {}
        self._blocking: dict[str, int] = {}  # the count after the last blocking call
        self._sends: Counter[str] = Counter()
        self.new_groups = 0

    def covers(self, group: dist.ProcessGroup) -> bool:
        return dist.distributed_c10d._world.pg_group_ranks.get(group, {}).keys() == self._ranks

    def read(self) -> int:
        for group in list(dist.distributed_c10d._world.pg_group_ranks):
            if self.covers(group):
                self._counts[group.group_name] = max(self._entering.get(group.group_name, 0), self._on(group))
        return sum(self._counts.values()) + self.new_groups

    def position(self, strict: dist.ProcessGroup | None) -> Position:
        """A rank depends on its blocking collectives, and on all those of the `strict` group."""
        self.read()
        return dict(self._counts), self._blocking | ({strict.group_name: self._on(strict)} if strict else {})

    @contextlib.contextmanager
    def collective(self, group: dist.ProcessGroup, *, blocking: bool) -> Iterator[None]:
        """Around the call. With TORCH_DISTRIBUTED_DEBUG=DETAIL it waits for all ranks before the backend counts it."""
        self._entering[group.group_name] = self._on(group) + 1
        try:
            yield
        finally:
            self._entering.pop(group.group_name, None)
        if blocking:
            self._blocking[group.group_name] = self._on(group)

    @contextlib.contextmanager
    def point_to_point(self, group: dist.ProcessGroup) -> Iterator[None]:
        """gloo numbers sends and receives too, which only some ranks take part in."""
        before = self._on(group)
        try:
            yield
        finally:
            self._sends[group.group_name] += self._on(group) - before

    def _on(self, group: dist.ProcessGroup) -> int:
        return count_on(group) - self._sends[group.group_name]


def count_on(group: dist.ProcessGroup) -> int:
    """The group's own count, from its start."""
    return sum(map(_count, _backends(group)))


def ahead(positions: Sequence[Position]) -> list[bool]:
    """For each rank, whether it has run past a collective that another has not entered, as NCCL lets it."""
    names = {name for _, needed in positions for name in needed}
    least = {name: min(counts.get(name, 0) for counts, _ in positions) for name in names}
    return [any(count > least[name] for name, count in needed.items()) for _, needed in positions]


def _backends(group: dist.ProcessGroup) -> set[Any]:
    """A group of "cpu:gloo,cuda:nccl" has two. Its own count is of one of them, or before torch 2.7 an error."""
    return {group._get_backend(device) for device in group._device_types}


def _count(backend: Any) -> int:
    with contextlib.suppress(RuntimeError):  # Not every backend counts; waits then end by the clock.
        return backend._get_sequence_number_for_group()
    return 0
