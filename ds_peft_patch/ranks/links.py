"""TCP connections between the ranks: to the log N neighbours that are a power of two away, and to others on demand.

gloo would connect every rank to every other, and a process usually may have only 1,024 files open.
"""

from __future__ import annotations

import contextlib
import hmac
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable

Idle = Callable[[], float]  # called while nothing moves. It raises, or gives the seconds until it wants another call
_DATA, _NEWS = range(2)
_HELLO = struct.Struct("<32sqq")  # the run's secret, the link's purpose, and the rank that has opened it
_CONNECT = 20.0  # seconds
_KEPT = 64  # ranks up to which a link to another than a neighbour stays open
_MOST_UNKNOWN = 128
# A link may be silent for hours between saves, and firewalls forget one after minutes. Probe each minute, for 30.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 30}


class Links:
    """A data link runs one way, and the rank that receives on it opens it."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.distances = [1 << step for step in range((size - 1).bit_length())]
        self.listener: socket.socket | None = None
        self.addresses: list[tuple[str, int]] = []
        self.secret = b""
        self._opened: dict[tuple[int, int], socket.socket] = {}  # by purpose and rank
        self._accepted: dict[tuple[int, int], socket.socket] = {}
        self._unknown: dict[socket.socket, tuple[bytes, float]] = {}  # what each has said, and when it came

    @property
    def for_news(self) -> list[socket.socket]:
        return [link for table in (self._opened, self._accepted) for key, link in table.items() if key[0] == _NEWS]

    def connect_to_neighbours(self) -> None:
        for distance in self.distances:
            for purpose in (_DATA, _NEWS):
                self._open(purpose, (self.rank + distance) % self.size)

    def accept_neighbours(self) -> None:
        deadline = time.monotonic() + _CONNECT

        def idle() -> float:
            if time.monotonic() > deadline:
                raise TimeoutError("another rank's connection has gone elsewhere")
            return 1

        for distance in self.distances:
            for purpose in (_DATA, _NEWS):
                self._accept(purpose, (self.rank - distance) % self.size, idle)

    def shift(self, distance: int, outgoing: Iterable[memoryview], incoming: Iterable[memoryview], idle: Idle) -> None:
        """Send to the rank `distance` before this one, and fill buffers from the rank as far after it."""
        target, source = (self.rank - distance) % self.size, (self.rank + distance) % self.size
        sending, receiving = filter(len, outgoing), filter(len, incoming)
        out, into = next(sending, None), next(receiving, None)
        try:
            inbox = self._open(_DATA, source) if into else None
            outbox = self._accept(_DATA, target, idle) if out else None
            while out or into:
                waits = []
                if out and outbox:
                    try:
                        out = out[outbox.send(out) :] or next(sending, None)
                    except BlockingIOError:
                        waits.append((outbox, select.POLLOUT))
                if into and inbox:
                    try:
                        if not (count := inbox.recv_into(into)):
                            raise ConnectionError("the connection was closed")
                        into = into[count:] or next(receiving, None)
                    except BlockingIOError:
                        waits.append((inbox, select.POLLIN))
                if waits and len(waits) == bool(out) + bool(into):
                    _wait(waits, idle)
        except OSError as error:
            raise RuntimeError(f"a link to another rank has failed: {error}") from error
        if self.size > _KEPT and distance not in self.distances:
            for link in (self._opened.pop((_DATA, source), None), self._accepted.pop((_DATA, target), None)):
                if link:
                    link.close()

    def admit(self) -> None:
        """Take in the connections that have come, and wait for none. Health checks connect too, and say nothing."""
        assert self.listener
        for link in list(self._unknown):
            self._greet(link)
        with contextlib.suppress(OSError):
            while True:
                link, _ = self.listener.accept()
                link.setblocking(False)
                self._unknown[link] = b"", time.monotonic()
                self._greet(link)
                if len(self._unknown) > _MOST_UNKNOWN:
                    del self._unknown[oldest := next(iter(self._unknown))]
                    oldest.close()

    def close(self) -> None:
        for link in filter(None, [*self._opened.values(), *self._accepted.values(), *self._unknown, self.listener]):
            with link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # A forked worker may have it open too.

    def _open(self, purpose: int, rank: int) -> socket.socket:
        if (purpose, rank) not in self._opened:
            link = self._opened[purpose, rank] = socket.create_connection(self.addresses[rank], _CONNECT)
            link.sendall(_HELLO.pack(self.secret, purpose, self.rank))
            _configure(link)
        return self._opened[purpose, rank]

    def _accept(self, purpose: int, rank: int, idle: Idle) -> socket.socket:
        assert self.listener
        while (purpose, rank) not in self._accepted:
            _wait([(link, select.POLLIN) for link in (self.listener, *self._unknown)], idle)
            self.admit()
        return self._accepted[purpose, rank]

    def _greet(self, link: socket.socket) -> None:
        hello, since = self._unknown.pop(link)
        try:
            if data := link.recv(_HELLO.size - len(hello)):
                hello += data
            else:
                return link.close()
        except BlockingIOError:
            pass
        except OSError:
            return link.close()
        if len(hello) < _HELLO.size and time.monotonic() < since + _CONNECT:
            self._unknown[link] = hello, since
        elif len(hello) == _HELLO.size and hmac.compare_digest(hello[: len(self.secret)], self.secret):
            self._accepted[_HELLO.unpack(hello)[1:]] = _configure(link)
        else:
            link.close()
        return None


def _configure(link: socket.socket) -> socket.socket:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEPALIVE.keys() & vars(socket).keys():
        link.setsockopt(socket.IPPROTO_TCP, vars(socket)[name], _KEEPALIVE[name])
    link.setblocking(False)
    return link


def _wait(links: list[tuple[socket.socket, int]], idle: Idle) -> None:
    poller = select.poll()
    for link, event in links:
        poller.register(link, event)
    while not poller.poll(1000 * idle()):
        pass
