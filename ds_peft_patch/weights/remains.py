"""Shards outlive their parameters: one rank may drop a model while another has yet to save it."""

from __future__ import annotations

import collections
import os
import time
import weakref

import torch
from torch import Tensor

from ds_peft_patch.ranks.board import Board
from ds_peft_patch.ranks.stacks import is_our_thread
from ds_peft_patch.runtime import runtime
from ds_peft_patch.weights.param import ShardedParam

_SLOWEST_POLL = 5.0


class Remains:
    """As much of a plain weight as it takes to serve it."""

    def __init__(self, weight: ShardedParam) -> None:
        self.id, self.numel, self.shard_numel = weight.id, weight.numel, weight.shard_numel
        self.shape: torch.Size = weight.shape
        self._holder: Tensor = weight.param.ds_tensor  # An optimizer points its .data elsewhere.
        self._length = len(weight.shard)

    @property
    def padded_shard(self) -> Tensor:
        return self._holder.data

    def leave_device(self) -> None:
        """Code that deletes a model counts on having its GPU memory back at once."""
        self._holder = self.padded_shard.cpu()

    @property
    def shard(self) -> Tensor:
        return self.padded_shard[: self._length]


class Keeper:
    """Frees a dropped weight's shard once every rank has dropped it. The count is kept in the store."""

    def __init__(self, board: Board, ranks: int) -> None:
        self._board, self._ranks, self._pid = board, ranks, os.getpid()
        self._dropped: collections.deque[int] = collections.deque()  # by the garbage collector, in any thread
        self._watched: set[int] = set()
        self._waiting: list[int] = []
        self._pause = self._next_poll = 0.0
        board.chore = self._count

    def keep(self, weight: ShardedParam) -> None:
        if weight.is_plain and weight.id not in runtime.shards:
            runtime.shards[weight.id] = Remains(weight)
        if weight.id not in self._watched:
            self._watched.add(weight.id)
            weakref.finalize(weight, self._drop, weight.id).atexit = False

    def _drop(self, key: int) -> None:
        # Our threads must never wait for the device, and a fork cannot use it.
        if (remains := runtime.shards.get(key)) and not is_our_thread() and os.getpid() == self._pid:
            remains.leave_device()
        self._dropped.append(key)

    def _count(self) -> None:
        while self._dropped:
            key = self._dropped.popleft()
            self._board.store.add(f"dropped/{key}", 1)
            self._waiting.append(key)
            self._pause = self._next_poll = 0.0
        if self._waiting and time.monotonic() >= self._next_poll:
            counts = self._board.store.multi_get([f"dropped/{key}" for key in self._waiting])
            for key in [key for key, count in zip(self._waiting, counts, strict=True) if int(count) >= self._ranks]:
                self._waiting.remove(key)
                runtime.shards.pop(key, None)
            self._pause = min(1.3 * self._pause + 0.02, _SLOWEST_POLL)
            self._next_poll = time.monotonic() + self._pause
