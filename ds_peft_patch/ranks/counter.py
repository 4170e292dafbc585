"""Where a rank is in its sequence of collectives, and which of them it waits for."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

Counts = Mapping[str, int]  # by a group's name
_NEW_GROUPS = "new_group"
_STUCK = 1.0  # seconds. Even an asynchronous call waits for all ranks if it is a group's first on NCCL.
_ALL = 2**60
_uncounted: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
_known_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, set[Any]] = weakref.WeakKeyDictionary()


class Position(NamedTuple):
    entered: Counts
    needed: Counts  # up to the last one that the training thread has waited for. It cannot go on without that one


class CollectiveCounter:
    """Counts the collectives that this rank has entered on all groups of exactly these ranks.

    DeepSpeed works on clones of the world group too, so one group's number is not enough.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = set(ranks)
        # All by the group's name, so that a destroyed group keeps its count.
        self._counts: dict[str, int] = {_NEW_GROUPS: 0}
        self._entering: dict[str, int] = {}
        self._in_call: dict[str, float] = {}  # since when the training thread has been starting one
        self._unawaited: dict[str, tuple[int, int]] = {}  # the latest run of such calls: the counts before and after
        self._trainers: dict[str, bool] = {}  # whether only the training thread has made calls, if any thread has

    def covers(self, group: dist.ProcessGroup) -> bool:
        return dist.distributed_c10d._world.pg_group_ranks.get(group, {}).keys() == self._ranks

    def read(self) -> int:
        for group in list(dist.distributed_c10d._world.pg_group_ranks):
            if self.covers(group):
                self._counts[group.group_name] = max(self._entering.get(group.group_name, 0), count_on(group))
        return sum(self._counts.values())

    def position(self) -> Position:
        """A collective that we have not seen, as one that C++ code makes, is taken to be waited for."""
        self.read()
        entered, runs, now = dict(self._counts), dict(self._unawaited), time.monotonic()
        before = {name: first for name, (first, last) in runs.items() if first < entered.get(name, 0) <= last}
        stuck = {name: n for name, n in entered.items() if self._in_call.get(name, now) < now - _STUCK}
        return Position(entered, entered | before | stuck)

    def with_threads(self, position: Position, but: Sequence[dist.ProcessGroup]) -> Position:
        """As if this rank had entered all that another of its threads might, on groups other than these."""
        sure = {_NEW_GROUPS, *(group.group_name for group in but), *(g for g, only in self._trainers.items() if only)}
        return position._replace(entered={name: n if name in sure else _ALL for name, n in position.entered.items()})

    def note_new_group(self) -> None:
        """`new_group` waits for all ranks as a collective does, and no backend counts it."""
        self._counts[_NEW_GROUPS] += 1

    @contextlib.contextmanager
    def collective(self, group: dist.ProcessGroup, *, blocking: bool, background: bool) -> Iterator[int]:
        """Around the call. With TORCH_DISTRIBUTED_DEBUG=DETAIL it waits for all ranks before the backend counts it."""
        name, number = group.group_name, count_on(group) + 1
        first, last = self._unawaited.pop(name, (0, 0))
        if not blocking:
            self._unawaited[name] = first if last == number - 1 else number - 1, number
        self._trainers[name] = self._trainers.get(name, True) and not background
        self._entering[name] = number
        if not background:
            self._in_call[name] = time.monotonic()
        try:
            yield number
        finally:
            self._entering.pop(name, None)
            self._in_call.pop(name, None)

    def note_wait(self, name: str, number: int) -> None:
        """The training thread waits for an asynchronous collective."""
        if run := self._unawaited.get(name):
            self._unawaited[name] = max(run[0], number), run[1]


def count_on(group: dist.ProcessGroup) -> int:
    return sum(map(_count, _backends(group))) - _uncounted.get(group, 0)


def start_from_zero(group: dist.ProcessGroup) -> None:
    """Where all ranks have entered the same collectives, whatever each has sent or received before the core started."""
    _uncounted[group] = _uncounted.get(group, 0) + count_on(group)


@contextlib.contextmanager
def point_to_point(group: dist.ProcessGroup) -> Iterator[None]:
    """gloo numbers sends and receives too, which only some ranks take part in."""
    before = count_on(group)
    try:
        yield
    finally:
        _uncounted[group] = _uncounted.get(group, 0) + count_on(group) - before


def progress(positions: Sequence[Position]) -> list[int]:
    """For each rank, how many it has entered of the collectives that some rank needs. Whoever has more waits."""
    most = {name: max(position.needed.get(name, 0) for position in positions) for name in _names(positions)}
    return [sum(min(position.entered.get(name, 0), count) for name, count in most.items()) for position in positions]


def ahead(positions: Sequence[Position]) -> list[bool]:
    """For each rank, whether it has run past a collective that another has not entered, as NCCL lets it."""
    least = entered_by_all(positions)
    return [not is_reached(position.needed, least) for position in positions]


def entered_by_all(positions: Sequence[Position]) -> Counts:
    return {name: min(position.entered.get(name, 0) for position in positions) for name in _names(positions)}


def is_reached(needed: Counts, entered: Counts) -> bool:
    return all(count <= entered.get(name, 0) for name, count in needed.items())


def _names(positions: Sequence[Position]) -> set[str]:
    return {name for position in positions for name in position.entered}


def _backends(group: dist.ProcessGroup) -> set[Any]:
    """A group of "cpu:gloo,cuda:nccl" has two. Its own count is of one of them, or before torch 2.7 an error."""
    if not (backends := _known_backends.get(group)):
        backends = _known_backends[group] = {group._get_backend(device) for device in group._device_types}
    return backends


def _count(backend: Any) -> int:
    try:
        return backend._get_sequence_number_for_group()
    except RuntimeError:  # Not every backend counts; waits then end by the clock.
        return 0
