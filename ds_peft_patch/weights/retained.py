"""Shards outlive their parameters: one rank may drop a model while another has yet to save it."""

from __future__ import annotations

import collections
import os
import weakref

import torch
from torch import Tensor

from ds_peft_patch.ranks.gossip import Facts, Gossip
from ds_peft_patch.ranks.threads import is_our_thread
from ds_peft_patch.weights.weight import Weight


class RetainedShard:
    """As much of a plain weight as it takes to serve it."""

    def __init__(self, weight: Weight) -> None:
        self.id, self.numel, self.shard_numel = weight.id, weight.numel, weight.shard_numel
        self.shape: torch.Size = weight.shape
        self.rank_device = weight.rank_device
        self._holder: Tensor = weight.param.ds_tensor  # An optimizer points its .data elsewhere.
        self._length = len(weight.shard)

    @property
    def padded_shard(self) -> Tensor:
        return self._holder.data

    stored = padded_shard

    def leave_device(self) -> None:
        """Code that deletes a model counts on having its GPU memory back at once."""
        self._holder = self.padded_shard.cpu()

    @property
    def shard(self) -> Tensor:
        return self.padded_shard[: self._length]


class Keeper:
    """Frees a dropped weight's shard once every rank has dropped it. Each tells the others a bit for each id."""

    def __init__(self, gossip: Gossip) -> None:
        self._gossip, self._pid = gossip, os.getpid()
        self._dropped: collections.deque[int] = collections.deque()  # by the garbage collector, in any thread
        self.shards: dict[int, RetainedShard] = {}
        self._watched: set[int] = set()
        self._waiting: set[int] = set()
        self._bits = 0
        gossip.on_wake = self._count

    def keep(self, weight: Weight) -> None:
        if weight.is_plain and weight.id not in self.shards:
            self.shards[weight.id] = RetainedShard(weight)
        if weight.id not in self._watched:
            self._watched.add(weight.id)
            weakref.finalize(weight, self._drop, weight.id).atexit = False

    def _drop(self, key: int) -> None:
        # Our threads must never wait for the device, and a fork cannot use it.
        if (retained := self.shards.get(key)) and not is_our_thread() and os.getpid() == self._pid:
            retained.leave_device()
        self._dropped.append(key)
        self._gossip.wake()

    def _count(self, news: Facts) -> None:
        gossip, before = self._gossip, self._bits
        while self._dropped:
            self._waiting.add(key := self._dropped.popleft())
            self._bits |= 1 << key
        if self._bits != before:
            gossip.tell(f"dropped/{gossip.rank}", self._bits.bit_count(), hex(self._bits))
        if self._waiting and any(key.startswith("dropped/") for key in news):
            everywhere = self._bits
            for rank in range(gossip.size):
                everywhere &= int(gossip.facts.get(f"dropped/{rank}", [0, "0"])[1], 16)
            for key in [key for key in self._waiting if everywhere >> key & 1]:
                self._waiting.remove(key)
                self.shards.pop(key, None)
