"""Which of a rank's threads speaks for it in the next round."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ds_peft_patch.errors import PeerError

_RECHECK = 0.002


class Turns:
    """First come, first served, so that a thread that saves and one that trains both get on."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[int] = collections.deque()
        self._pins: list[int] = []  # threads that need the weights to stay as they are
        self._writer_waits = False

    def take(self, *, to_write: bool = False) -> None:
        me = threading.get_ident()
        with self._changed:
            if me in self._queue:
                raise PeerError("a signal handler needs the other ranks, and one of them has stopped answering.")
            while True:
                self._queue.append(me)
                self._changed.wait_for(lambda: self._queue[0] == me)
                if not to_write or all(pin == me for pin in self._pins):
                    self._writer_waits = self._writer_waits and not to_write
                    return
                self._writer_waits = True
                self.give_back()
                self._changed.wait_for(lambda: all(pin == me for pin in self._pins))

    def take_if_free(self) -> bool:
        with self._changed:
            if free := not self._queue:
                self._queue.append(threading.get_ident())
            return free

    def give_back(self) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()

    @contextmanager
    def pinned(self, is_writing: Callable[[], bool]) -> Iterator[None]:
        """No other thread begins a write during the block. As a write needs every rank, no rank does."""
        me = threading.get_ident()
        while not self._pin(me, is_writing):
            time.sleep(_RECHECK)
        try:
            yield
        finally:
            with self._changed:
                self._pins.remove(me)
                self._changed.notify_all()

    def _pin(self, me: int, is_writing: Callable[[], bool]) -> bool:
        self.take()  # A write begins only in a turn.
        try:
            with self._changed:
                # A writer that the last pin has held up goes first.
                if possible := me in self._pins or not (self._writer_waits or is_writing()):
                    self._pins.append(me)
                return possible
        finally:
            self.give_back()
