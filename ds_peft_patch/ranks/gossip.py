"""News for all ranks, outside the rounds. Each rank's thread passes on to its neighbours what is new to it.

So news takes log N hops, goes around a rank that is dead or frozen, and costs nothing while there is none.
"""

from __future__ import annotations

import collections
import contextlib
import json
import select
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ds_peft_patch.ranks.links import Links
from ds_peft_patch.ranks.threads import THREAD_PREFIX

ROLL_CALL = 1.5  # seconds in which a living rank answers
Facts = dict[str, list[Any]]  # of two values for a key, the greater is the newer


class Status(NamedTuple):
    """A rank's answer to a roll call."""

    entered: int
    waits: bool  # in a round, or by the look of its stack in a collective
    doing: str


class Gossip:
    def __init__(self, links: Links) -> None:
        self.facts: Facts = {"ping": [-1], "roll": [0]}
        self.news = threading.Event()  # set while there may be a ping to answer
        self.status: Callable[[], Status] = lambda: Status(0, False, "elsewhere")
        self.on_wake: Callable[[Facts], None] = lambda news: None  # run by the thread each time that it wakes
        self.rank, self.size = links.rank, links.size
        self._buffers = {link: (bytearray(), bytearray()) for link in links.for_news}  # received, and to be sent
        self._told: collections.deque[Facts] = collections.deque()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._thread: threading.Thread | None = None

    @property
    def pinged(self) -> int:
        """The latest round for which some rank, kept waiting, has pinged the others' responders."""
        return self.facts["ping"][0]

    @property
    def lost(self) -> bool:
        """Whether some rank has given the others up."""
        return "lost" in self.facts

    def start(self) -> None:
        if not self._thread and self._ear.fileno() >= 0:
            self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX} gossip", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self.wake()
            thread.join(2)  # A daemon thread that is inside torch at exit can abort the process.

    def close(self) -> None:
        self.stop()
        self._bell.close()
        self._ear.close()

    def tell(self, key: str, *value: object) -> None:
        self._told.append({key: list(value)})
        if threading.current_thread().name != f"{THREAD_PREFIX} gossip":
            self.start()
        self.wake()

    def wake(self) -> None:
        """It takes no lock, so the garbage collector may call it."""
        with contextlib.suppress(OSError):
            self._bell.send(b".")

    def call_roll(self) -> int:
        """Returns the number to pass to `answers`."""
        self.tell("roll", serial := self.facts["roll"][0] + 1)
        return serial

    def answers(self, serial: int) -> dict[int, Status]:
        found = {rank: self.facts.get(f"status/{rank}", [0]) for rank in range(self.size)}
        return {rank: Status(*answer[1:]) for rank, answer in found.items() if answer[0] >= serial}

    def _run(self) -> None:
        while self._thread is threading.current_thread():
            poller = select.poll()
            poller.register(self._ear, select.POLLIN)
            for link, (_, unsent) in self._buffers.items():
                poller.register(link, select.POLLIN | (select.POLLOUT if unsent else 0))
            if self._ear.fileno() in (ready := dict(poller.poll())):
                self._ear.recv(4096)
            for link in [link for link in self._buffers if link.fileno() in ready]:
                self._receive(link)
            news = self._merge()
            self._pass_on(json.dumps(news).encode() + b"\n" if news else b"")
            self.on_wake(news)

    def _receive(self, link: socket.socket) -> None:
        received = self._buffers[link][0]
        try:
            data = link.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:  # That rank is gone. Whoever needs it finds out in a round.
            del self._buffers[link]
        *lines, received[:] = (received + data).split(b"\n")
        self._told.extend(map(json.loads, lines))

    def _merge(self) -> Facts:
        news: Facts = {}
        while self._told:
            for key, value in self._told.popleft().items():
                if key not in self.facts or value > self.facts[key]:
                    self.facts[key] = news[key] = value
                    if key == "roll":
                        self._told.append({f"status/{self.rank}": [*value, *self.status()]})
        if "ping" in news:
            self.news.set()
        return news

    def _pass_on(self, line: bytes) -> None:
        for link, (_, unsent) in self._buffers.items():
            unsent += line
            with contextlib.suppress(OSError):
                del unsent[: link.send(unsent) if unsent else 0]
