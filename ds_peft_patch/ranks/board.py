"""The thread that talks to torch.distributed's store. No other does, as a frozen store blocks its caller for good."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from ds_peft_patch.ranks.stacks import THREAD_PREFIX

T = TypeVar("T")
ROLL_CALL = 1.5  # seconds in which a living rank answers
_IDLE_POLL = 0.1
_AFTER_FAILURE = 1e6  # torch prints a stack trace for each request to a dead store
_KEYS = ["knock", "lost", "roll"]


class Status(NamedTuple):
    """A rank's answer to a roll call."""

    entered: int
    waits: bool  # in a round, or by the look of its stack in a collective
    doing: str


class Board:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self._rank, self._size = store, rank, size
        self.knocked = -1  # the latest round in which some rank has been kept waiting
        self.news = threading.Event()  # set while there may be a knock to answer
        self.lost = False  # whether some rank has given the others up
        self.status: Callable[[], Status] = lambda: Status(0, False, "elsewhere")
        self.chore: Callable[[], None] = lambda: None  # run after each look at the store
        self._roll, self._pause = 0, _IDLE_POLL
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        for key in _KEYS[1:]:
            store.add(key, 0)
        store.multi_set(["knock", f"status/{rank}"], ["-1", "[0]"])

    def start(self) -> None:
        if not self._thread:
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX} board", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread:
            self._jobs.put(None)
            self._thread.join(2)  # A daemon thread that is inside torch at exit can abort the process.
            self._thread = None

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(job())
            except RuntimeError as error:
                future.set_exception(error)

        self.start()
        self._jobs.put(run)
        return future

    def knock(self, round: int) -> None:
        self.submit(lambda: self.store.set("knock", str(round)))

    def call_roll(self) -> dict[int, Status]:
        """For a job: the ranks that answer in time."""
        serial, deadline = self.store.add("roll", 1), time.monotonic() + ROLL_CALL
        while True:
            self._look()
            answers = map(json.loads, self.store.multi_get([f"status/{rank}" for rank in range(self._size)]))
            found = {rank: Status(*answer[1:]) for rank, answer in enumerate(answers) if answer[0] >= serial}
            if len(found) == self._size or time.monotonic() > deadline:
                return found
            time.sleep(_IDLE_POLL)

    def _run(self) -> None:
        jobs = self._jobs
        while True:
            with contextlib.suppress(queue.Empty):
                if (job := jobs.get(timeout=self._pause)) is None:
                    return
                job()
            try:
                self._look()
                self.chore()
            except RuntimeError:  # The store is gone. The rank finds out when it needs the others.
                self._pause = _AFTER_FAILURE

    def _look(self) -> None:
        knocked, lost, roll = map(int, self.store.multi_get(_KEYS))
        self._pause = 0.001 if knocked != self.knocked else min(self._pause * 1.3, _IDLE_POLL)  # Knocks come in runs.
        if knocked != self.knocked:
            self.knocked = knocked
            self.news.set()
        if roll != self._roll:
            self._roll = roll
            self.store.set(f"status/{self._rank}", json.dumps([roll, *self.status()]))
        self.lost = self.lost or bool(lost)
