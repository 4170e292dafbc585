"""What the process, and each of its threads, knows about partitioned weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from ds_peft_patch.ranks.threads import ThreadState

if TYPE_CHECKING:
    from torch import Tensor

    from ds_peft_patch.weights.streams import Streams
    from ds_peft_patch.weights.tensor.intercept import Interceptor
    from ds_peft_patch.weights.weight import Weight


class Weights:
    current: ClassVar[Weights]

    def __init__(self) -> None:
        self.by_id: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self.cast: weakref.WeakSet[Weight] = weakref.WeakSet()  # those that a cast has moved out of optimizer slots
        self.intercept: Callable[[Weight], object] | None = None  # makes a new weight answer for the whole
        self.exposed: dict[Weight, tuple[Tensor, int]] = {}  # whole copies behind raw pointers, and their checksums
        # Does this rank's part of a save that another has begun alone, and returns why that has failed, or "".
        self.on_commission: Callable[[Weight, str], str] = lambda *_: "the patch checkpoints is off"
        self.freed = 0  # bytes, while models were built, since the heap was last returned to the system
        self.streams: Streams | None = None  # on a GPU


class _WithWeights(ThreadState):
    def __init__(self) -> None:
        self.converting = False  # inside Module._apply
        self.before_init: list[Callable[[], None]] = []  # to run when a zero.Init is next entered
        # For each open GatheredParameters with a modifier_rank, the other weights that this rank alone has changed.
        self.deferred: list[list[Weight]] = []
        self.arriving: list[Interceptor] = []  # of weights that an engine is about to use, and that are not yet whole
        # In a background thread, by id: the weights of its last state dict that it has yet to read, each with the
        # version that it had at the first read.
        self.unread: dict[int, int | None] = {}


thread = _WithWeights()
