"""What a rank can ask of the others that share its weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.distributed import ProcessGroup

from ds_peft_patch.errors import PeerError, ZeroPatchError, describe, logger
from ds_peft_patch.ranks import signals, threads
from ds_peft_patch.ranks.gossip import Gossip
from ds_peft_patch.ranks.protocol import LAST, Kind, Writing
from ds_peft_patch.ranks.rounds import PAUSE, Reply, Request, Rounds, Server, from_bits, to_bits
from ds_peft_patch.ranks.threads import thread
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.wrapping import replaced

PATIENCE = 60.0  # seconds that a read waits for a rank that may only be late, before its responder serves it
COMMISSION = "do "  # begins the note of a read that is an order
_STEP_GRACE = 2.0  # seconds for which a rank must be in another collective before a step fails
_RECHECK = 0.1  # A ping may be for a round that this rank had not reached, or have come in another thread's turn.


class Channel(Rounds):
    """The verbs for the rounds among one set of ranks that shares weights.

    In each verb, `what` completes "rank 0 is ..." in errors, and ranks with equal `key` and `ids` want the same. They
    learn each other's `note`, a JSON value, and `amount`, a number that costs no further exchange.
    """

    def __init__(self, group: ProcessGroup, transport: Transport | None, server: Callable[[Channel], Server]) -> None:
        super().__init__(group, transport)
        self.in_lockstep = 0  # engines for which this rank serves before each collective
        self.peers_may_read = False  # the same for the next collective only
        self.server = server(self)
        self._responder: threading.Thread | None = None

    def read(
        self,
        what: str,
        key: object,
        ids: Sequence[int],
        *,
        order: int,
        amount: int = 0,
        patient: bool = False,
        meanwhile: Callable[[], object] | None = None,
    ) -> Reply:
        """Ask for weights. If the reply is `agreed`, all ranks must now gather them in the way that `key` stands for.

        Otherwise it holds at least one of them. Of several reads, the lowest `order` is served first. A `patient`
        one waits for a late rank until the timeout.
        """
        patience = None if patient else PATIENCE
        request = Request(Kind.READ, what, key, ids, amount=amount, order=order, patience=patience, meanwhile=meanwhile)
        return self.ask(request)

    def summarize(self, what: str, weight_id: int, statistic: str) -> list[float]:
        """A read of one number from each rank, for which no shard moves."""
        amount = to_bits(self.server.summarize(weight_id, statistic, None))
        request = Request(Kind.READ, what, statistic, [weight_id], statistic, amount, weight_id, patience=PATIENCE)
        reply = self.ask(request)
        return reply.summaries or [from_bits(bits) for bits in reply.amounts]

    def tabulate(self, what: str, weight_id: int, statistic: str) -> list[list[float]] | None:
        """A read of a list of numbers from each rank. None if all ranks ask, and must now gather them."""
        request = Request(Kind.READ, what, f"each {statistic}", [weight_id], f"each {statistic}", patience=PATIENCE)
        return self.ask(request).summaries or None

    def commission(self, what: str, weight_id: int, order: str) -> list[Any] | None:
        """Have each rank carry out `order`, as it serves a read. Their answers, or None if all ranks ask for it."""
        note = COMMISSION + order
        return self.ask(Request(Kind.READ, what, note, [weight_id], note, patience=PATIENCE)).summaries or None

    def write(
        self,
        what: str,
        key: object,
        ids: Sequence[int] = (),
        *,
        note: object = None,
        amount: int = 0,
        optional: bool = False,
    ) -> Reply:
        """Wait until every rank is about to make this change. If they are not, raise, unless it is `optional`."""
        return self.ask(Request(Kind.OFFER if optional else Kind.WRITE, what, key, ids, note, amount))

    def reduce(self, what: str, key: object, *, note: object = None, amount: int = 0, optional: bool = False) -> Reply:
        """A part of the training step."""
        kind, patience = (Kind.OFFER, None) if optional else (Kind.STEP, _STEP_GRACE)
        return self.ask(Request(kind, what, key, note=note, amount=amount, patience=patience))

    def together(self, what: str, key: object, note: object = None, *, amount: int = 0, patient: bool = False) -> Reply:
        """Who is making the same call? The notes are theirs, and it never fails for lack of them.

        It is `agreed` if all ranks are, after the same collectives, and so may run some for it.
        """
        patience = None if patient else PATIENCE
        return self.ask(Request(Kind.READ, what, key, (), note, amount, LAST, patience=patience))

    @contextlib.contextmanager
    def join(self, what: str, key: object, note: object = None, *, patient: bool = False) -> Iterator[dict[int, Any]]:
        """Yields the notes of `together`. Those ranks leave the block together, and if one raises, all do."""
        members = self.together(what, ("members", key), note, patient=patient).notes

        def wait_for_members(failure: str | None) -> dict[int, str | None]:
            request = Request(Kind.JOIN, what, ("join", key, list(members)), note=failure, size=len(members))
            return self.ask(request).notes if len(members) > 1 else {}

        try:
            yield members
        except Exception as error:
            if not isinstance(error, PeerError):
                wait_for_members(describe(error))
            raise
        self.raise_if_any_failed(what, wait_for_members(None))

    def before_collective(self) -> None:
        """Serve until all ranks have come: once inside a collective, only the slower side channel can."""
        if (self.in_lockstep or self.peers_may_read) and not self.is_agreed:
            self.peers_may_read = False
            self.ask(Request(Kind.COLLECTIVE, "", key="collective"))

    def pause(self) -> None:
        """Before the responder stops for a while: serve a rank that is still reading."""
        if self._responder and not self.someone_paused:  # A paused rank would never answer.
            with contextlib.suppress(ZeroPatchError):
                self.ask(Request(Kind.OFFER, "disabling the plugin", PAUSE, patience=PATIENCE))

    def leave(self) -> None:
        """Serve until all ranks have finished."""
        with contextlib.suppress(ZeroPatchError):  # A peer's death is that peer's to report.
            self.ask(Request(Kind.LEAVE, "finished", key="leave"))

    def raise_if_any_failed(self, what: str, failures: Mapping[int, str | None]) -> None:
        """`failures` holds, by rank, the text of its error or nothing."""
        for rank, failure in failures.items():
            if failure and self.transport:
                raise PeerError(f"{self.transport.names([rank])} failed while {what}: {failure}")

    @property
    def is_agreed(self) -> bool:
        return self in thread.agreed

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """A section that all ranks have agreed to run, so that its collectives need no round."""
        sections = thread.agreed
        sections.append(self)
        try:
            yield
        finally:
            sections.pop()

    @contextlib.contextmanager
    def changing_shards(self, writer: Writing = Writing.OURS) -> Iterator[None]:
        """Around the round that agrees on a write, and the write. From that round on, this rank serves no read."""
        with signals.deferred(), replaced(thread, "writes", writer):
            before = self.member.writing
            try:
                yield
            finally:
                self.member.writing = before

    @contextlib.contextmanager
    def pinned(self, what: str) -> Iterator[None]:
        """For several reads that must be of the same step. Those of the training thread are anyway."""
        self.refuse_fork(what)
        with contextlib.ExitStack() as stack:
            if threads.is_background_thread():
                stack.enter_context(self.turns.pinned(lambda: bool(self.member.writing)))
            yield

    def start_responder(self) -> None:
        """The thread that answers for this rank while the rank itself is elsewhere."""
        if self.transport and not self._responder:
            self.transport.gossip.start()
            name, gossip = f"{threads.THREAD_PREFIX} responder", self.transport.gossip
            self._responder = threading.Thread(target=self._respond, args=[gossip], name=name, daemon=True)
            self._responder.start()

    def stop_threads(self) -> None:
        responder, self._responder = self._responder, None
        if self.transport:
            self.transport.gossip.news.set()
            if responder:
                responder.join(2)  # A daemon thread that is inside torch at exit can abort the process.
            self.transport.gossip.stop()
        self.server.stop()

    def close(self) -> None:
        self.closed = True
        self.stop_threads()
        if self.transport:
            self.transport.close()

    def _respond(self, gossip: Gossip) -> None:
        try:
            while self._responder is threading.current_thread() and not gossip.lost:
                self.answer()
                gossip.news.wait(_RECHECK)
                gossip.news.clear()
        except RuntimeError as error:  # The rank itself finds out when it next needs the others.
            logger.warning("ds_peft_patch: this rank has stopped serving the others: %s", error)
