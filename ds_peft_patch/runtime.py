"""All that the plugin accumulates in a process, and the one place where it is undone.

Every part keeps its state here. This module imports none of them: their names below serve only as types.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.util import Finalize

    from torch import Tensor, nn
    from torch.distributed import ProcessGroup
    from torch.multiprocessing.reductions import StorageWeakRef

    from ds_peft_patch.adapters.merge import MergeJob
    from ds_peft_patch.engine.tracking import Engine
    from ds_peft_patch.ranks.channel import Channel
    from ds_peft_patch.runner.backward import Place
    from ds_peft_patch.runner.fetcher import Fetcher
    from ds_peft_patch.runner.forward import Frame
    from ds_peft_patch.weights.param import Interceptor, ShardedParam
    from ds_peft_patch.weights.remains import Remains
    from ds_peft_patch.weights.streams import Streams


class ThreadState(threading.local):
    """What the current thread is in the middle of."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []  # the forwards of modules without an engine, outermost first
        self.watched: dict[int, list[Place]] = {}  # by storage: gathered weights that autograd must not keep
        self.saving_hooks: list[Any] = []  # autograd's pairs of saved-tensor hooks, before torch 2.8
        self.merge: MergeJob | None = None
        self.converting = False  # inside Module._apply
        self.sees_placeholders = False  # inside code that is written for them
        # For each open GatheredParameters with a modifier_rank, the other weights that this rank alone has changed.
        self.deferred: list[list[ShardedParam]] = []
        self.arriving: list[Interceptor] = []  # of weights that an engine is about to use, and that are not yet whole
        self.agreed: list[Channel] = []  # the open sections in which ranks are known to do the same
        self.writes = 0  # a `Writing`, inside a block that changes shards
        self.deferring = 0  # depth of sections that signal handlers must not interrupt
        self.signals: list[tuple[float, Callable[[], object]]] = []  # the handlers that wait, each since when
        # Beside the training thread: the weights of the last state dict not yet read, and the generation of the rest.
        self.unread: set[int] = set()
        self.read_in: int | None = None

    @contextmanager
    def afresh(self) -> Iterator[None]:
        before = dict(vars(self))
        ThreadState.__init__(self)
        try:
            yield
        finally:
            vars(self).update(before)


class Runtime:
    def __init__(self) -> None:
        self.thread = ThreadState()
        self.trainer = threading.main_thread().ident or 0  # the thread that last partitioned a weight or ran an engine
        self.running = threading.RLock()  # held while an engine runs, or another thread keeps its weights gathered
        self.rank: int | None = None  # once a weight has been partitioned
        self.done: Counter[str] = Counter()  # for the summary

        self.channels: dict[tuple[int, ...], Channel] = {}  # by set of ranks
        self.channels_by_group: dict[ProcessGroup, Channel] = {}
        self.early_collectives = 0  # those of all ranks, entered while there was no channel
        self.serving = False  # whether channels answer for this rank while it is elsewhere
        self.exit_hook: Finalize | None = None
        self.exit_failed = False  # set by sys.exit, whose status an exit hook cannot see

        self.weights: weakref.WeakValueDictionary[int, ShardedParam] = weakref.WeakValueDictionary()
        self.shards: dict[int, Remains] = {}  # what other ranks can still read of each weight once it is gone here
        self.cast_weights: weakref.WeakSet[ShardedParam] = weakref.WeakSet()  # cast out of their optimizer slots
        self.intercept: Callable[[ShardedParam], object] | None = None  # makes a new weight answer for the whole
        self.exposed: dict[ShardedParam, tuple[Tensor, int]] = {}  # whole copies behind raw pointers, and checksums
        self.addresses: dict[ShardedParam, Tensor] = {}  # untouched memory, for code that only compares pointers
        # By purpose: whole copies that may still be alive, each with the generation in which it was made.
        self.recent: dict[str, MutableMapping[ShardedParam, tuple[int, StorageWeakRef]]] = {}
        self.generation = 0  # counts writes to shards, so that a whole copy can be known to be current
        self.streams: Streams | None = None  # on a GPU

        self.engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()
        self.adopting = False  # whether modules without an engine are given to the runner
        self.fetcher: Fetcher | None = None  # the runner's
        self.fetching_blocks = False  # whether engines do
        # Modules whose calls we go around, each with the function that puts it back as it was.
        self.altered: weakref.WeakKeyDictionary[nn.Module, Callable[[nn.Module], None]] = weakref.WeakKeyDictionary()

    def suspend(self) -> None:
        """For `disable()`. Connections stay open, because only all ranks together could open them again."""
        for channel in self.channels.values():
            channel.pause()
        self.stop_serving()
        self.restore_modules()

    def stop_serving(self) -> None:
        self.serving = False
        self.shards.clear()
        for channel in self.channels.values():
            channel.stop_threads()
        if self.exit_hook:
            self.exit_hook.cancel()
            self.exit_hook = None

    def restore_modules(self) -> None:
        for module, restore in list(self.altered.items()):
            restore(module)
        self.altered.clear()
        self.fetcher = None
        for weight in list(self.weights.values()):
            weight.remove_guard()

    def restore_weights(self) -> None:
        self.exposed.clear()
        self.addresses.clear()
        self.recent.clear()
        for weight in list(self.weights.values()):
            if weight.interceptor is not None:
                weight.interceptor.uninstall()

    def end_job(self, *, failed: bool) -> None:
        """Serve the other ranks until they have finished too, unless this one has failed. Then close."""
        for channel in self.channels.values():
            if not failed:
                channel.leave()
            channel.close()
        self.channels.clear()
        self.channels_by_group.clear()
        self.early_collectives = 0
        self.shards.clear()


runtime = Runtime()
