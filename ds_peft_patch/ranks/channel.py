"""What a rank can ask of the others that share its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.distributed import ProcessGroup

from ds_peft_patch.errors import PeerError, ZeroPatchError, describe
from ds_peft_patch.ranks import signals, stacks
from ds_peft_patch.ranks.counter import CollectiveCounter
from ds_peft_patch.ranks.protocol import LAST, Kind, Writing
from ds_peft_patch.ranks.responder import Responder
from ds_peft_patch.ranks.rounds import PAUSE, Reply, Request, Rounds, Server, from_bits, to_bits
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.runtime import runtime
from ds_peft_patch.wrapping import replaced

PATIENCE = 60.0  # seconds that a read waits for a rank that may only be late, before its responder serves it
_STEP_GRACE = 2.0  # seconds for which a rank must be in another collective before a step fails


class Channel:
    """The rounds among one set of ranks that shares weights. Without a transport, ranks are taken to do the same.

    In each verb, `what` completes "rank 0 is ..." in errors, and ranks with equal `key` and `ids` want the same. They
    learn each other's `note`, a JSON value, and `amount`, a number that costs no further exchange.
    """

    def __init__(
        self,
        ranks: tuple[int, ...],
        rank: int,
        group: ProcessGroup,
        transport: Transport | None,
        server: Callable[[Channel], Server],
    ) -> None:
        self.rank, self.size, self.group, self.transport = rank, len(ranks), group, transport
        self.counter = CollectiveCounter(ranks)
        self.in_lockstep = False  # whether this rank serves before each collective
        self.peers_may_read = False  # the same for the next collective only
        self.server = server(self)
        self._rounds = Rounds(group, transport, self.counter, self.server)
        self._ask = self._rounds.ask
        self._responder: Responder | None = None

    def read(
        self, what: str, key: object, ids: Sequence[int], *, order: int, amount: int = 0, patient: bool = False
    ) -> Reply:
        """Ask for weights. If the reply is `agreed`, all ranks must now gather them in the way that `key` stands for.

        Otherwise it holds at least one of them. Of several reads, the lowest `order` is served first. A `patient`
        one waits for a late rank until the timeout.
        """
        patience = None if patient else PATIENCE
        return self._ask(Request(Kind.READ, what, key, ids, amount=amount, order=order, patience=patience))

    def summarize(self, what: str, weight_id: int, statistic: str) -> list[float]:
        """A read of one number from each rank, for which no shard moves."""
        amount = to_bits(self.server.summarize(weight_id, statistic, None))
        request = Request(Kind.READ, what, statistic, [weight_id], statistic, amount, weight_id, patience=PATIENCE)
        return [from_bits(bits) for bits in self._ask(request).amounts]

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
        return self._ask(Request(Kind.OFFER if optional else Kind.WRITE, what, key, ids, note, amount))

    def reduce(
        self, what: str, key: object, *, ready: Sequence[int] = (), amount: int = 0, optional: bool = False
    ) -> Reply:
        """A part of the training step. The notes hold each rank's `ready`, the gradients that it has to reduce."""
        kind, patience = (Kind.OFFER, None) if optional else (Kind.STEP, _STEP_GRACE)
        return self._ask(Request(kind, what, key, note=list(ready), amount=amount, patience=patience))

    def members(self, what: str, key: object, note: object = None, *, patient: bool = False) -> dict[int, Any]:
        """The notes of the ranks that are making the same call, by rank. It never fails for lack of them."""
        return self._look_around(what, key, note, patient).notes

    def together(self, what: str, key: object, amount: int = 0, *, patient: bool = False) -> Reply:
        """`agreed` if all ranks are making the same call, after the same collectives, and so may run some for it."""
        return self._look_around(what, key, None, patient, amount)

    @contextlib.contextmanager
    def join(self, what: str, key: object, note: object = None, *, patient: bool = False) -> Iterator[dict[int, Any]]:
        """Yields `members`, who leave the block together and serve each other's reads. If one raises, all do."""
        members = self.members(what, key, note, patient=patient)

        def wait_for_members(failure: str | None) -> dict[int, str | None]:
            request = Request(Kind.JOIN, what, ("join", key, list(members)), note=failure, size=len(members))
            return self._ask(request).notes if len(members) > 1 else {}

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
            self._ask(Request(Kind.COLLECTIVE, "", key="collective"))

    def pause(self) -> None:
        """Before the responder stops for a while: serve a rank that is still reading."""
        if self._responder and not self._rounds.someone_paused:  # A paused rank would never answer.
            with contextlib.suppress(ZeroPatchError):
                self._ask(Request(Kind.OFFER, "disabling the plugin", PAUSE, patience=PATIENCE))

    def leave(self) -> None:
        """Serve until all ranks have finished."""
        with contextlib.suppress(ZeroPatchError):  # A peer's death is that peer's to report.
            self._ask(Request(Kind.LEAVE, "finished", key="leave"))

    def raise_if_any_failed(self, what: str, failures: Mapping[int, str | None]) -> None:
        """`failures` holds, by rank, the text of its error or nothing."""
        for rank, failure in failures.items():
            if failure and self.transport:
                raise PeerError(f"{self.transport.names([rank])} failed while {what}: {failure}")

    def have_ranks_diverged(self) -> bool:
        """Since this was last asked."""
        diverged, self._rounds.has_served = self._rounds.has_served, False
        return diverged

    @property
    def is_agreed(self) -> bool:
        return self in runtime.thread.agreed

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """A section that all ranks have agreed to run, so that its collectives need no round."""
        sections = runtime.thread.agreed
        sections.append(self)
        try:
            yield
        finally:
            sections.pop()

    @contextlib.contextmanager
    def changing_shards(self, writer: Writing = Writing.OURS) -> Iterator[None]:
        """Around the round that agrees on a write, and the write. From that round on, this rank serves no read."""
        member = self._rounds.member
        with signals.deferred(), replaced(runtime.thread, "writes", writer):
            before = member.writing
            try:
                yield
            finally:
                member.writing = before

    @contextlib.contextmanager
    def pinned(self, what: str) -> Iterator[None]:
        """For several reads that must be of the same step. Those of the training thread are anyway."""
        self._rounds.refuse_fork(what)
        with contextlib.ExitStack() as stack:
            if stacks.is_bystander():
                stack.enter_context(self._rounds.turns.pinned(lambda: bool(self._rounds.member.writing)))
            yield

    def watched(self, what: str) -> AbstractContextManager[None]:
        """Around a transfer that all ranks have agreed on."""
        return self._rounds.watched(what)

    def _look_around(self, what: str, key: object, note: object, patient: bool, amount: int = 0) -> Reply:
        request = Request(Kind.READ, what, ("members", key), note=note, amount=amount, order=LAST)
        request.patience = None if patient else PATIENCE
        return self._ask(request)

    def start_responder(self) -> None:
        if self.transport and not self._responder:
            self.transport.board.start()
            self._responder = Responder(self.transport.board, self._rounds.answer)
            self._responder.start()

    def stop_threads(self) -> None:
        if self._responder:
            self._responder.stop()
            self._responder = None
        if self.transport:
            self.transport.board.stop()

    def close(self) -> None:
        self._rounds.closed = True
        self.stop_threads()
        if self.transport:
            self.transport.close()
