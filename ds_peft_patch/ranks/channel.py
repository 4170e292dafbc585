"""Rounds: how a rank asks the others for something, and serves them while it waits."""

from __future__ import annotations

import contextlib
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor
from torch.distributed import ProcessGroup

from ds_peft_patch import settings
from ds_peft_patch.errors import PeerError, RankMismatchError, UnsupportedError, ZeroPatchError, describe
from ds_peft_patch.ranks.counter import CollectiveCounter
from ds_peft_patch.ranks.protocol import LAST, Kind, Post, Verdict, decide, digest, in_order
from ds_peft_patch.ranks.responder import Responder
from ds_peft_patch.ranks.stacks import describe_main_thread
from ds_peft_patch.ranks.transport import TICK, Transport

PATIENCE = 3.0  # seconds that a read waits for ranks that may just be slow, before their responders serve it
_PAUSE_TAG = digest(("pause", []))

_REMEDIES = {
    Kind.WRITE: "Each rank holds a part of these weights, so make this call on every rank.",
    Kind.JOIN: "Keep collectives of your own out of this call, or make them on every rank.",
}
_STEP_REMEDY = "Every rank must make the same backward, step and collective calls: give each as many batches."


class Server(Protocol):
    """The owner of the shards."""

    def objection(self, ids: Sequence[int]) -> str:
        """Why this rank cannot serve these weights, or ""."""

    def serve(self, ids: Sequence[int], channel: Channel, via_side_group: bool, keep: set[int]) -> dict[int, Tensor]:
        """Join a gather, and return the values in `keep`."""

    def summarize(self, weight_id: int, statistic: str) -> float:
        """A number for this rank's shard."""


@dataclass
class _Request:
    kind: Kind
    what: str  # for errors; completes "rank 0 is ..."
    key: object = None  # ranks with equal keys and ids want the same
    ids: Sequence[int] = ()
    note: object = None
    amount: int = 0
    order: int = 0
    size: int = 0
    patience: float | None = None  # seconds to wait for ranks that may be slow, if not DS_PEFT_PATCH_TIMEOUT


@dataclass
class Reply:
    agreed: bool = False  # every rank concerned made this request, and may now run collectives for it
    notes: dict[int, Any] = field(default_factory=dict)  # JSON values by rank, of those that made this request
    amounts: list[int] = field(default_factory=list)
    values: dict[int, Tensor] = field(default_factory=dict)  # by id: all or part of a read that was served


class Channel:
    """The rounds among one set of ranks that shares weights. Without a transport, ranks are taken to do the same.

    In each verb, `what` completes "rank 0 is ..." in errors, and ranks with equal `key` and `ids` want the same. They
    learn each other's `note`, a JSON value, and `amount`, a number that costs no further exchange.
    """

    def __init__(
        self, ranks: tuple[int, ...], rank: int, group: ProcessGroup, transport: Transport | None, server: Server
    ) -> None:
        self.rank, self.size, self.group, self.transport = rank, len(ranks), group, transport
        self.counter = CollectiveCounter(ranks)
        self.in_lockstep = False  # whether this rank serves before each collective
        self.peers_may_read = False  # the same for the next collective only
        self._server = server
        self._turn = threading.Lock()  # held by whichever thread speaks for this rank
        self._round = 0
        self._inside = 0  # depth of sections in which ranks are known to do the same
        self._unsettled: list[int] = []
        self._alone_at: int | None = None  # count of collectives at which peers were last given up on
        self._someone_paused = False  # whether the last round let a rank stop answering without the others
        self._closed = False
        self._responder: Responder | None = None

    def read(
        self, what: str, key: object, ids: Sequence[int], *, order: int, amount: int = 0, patient: bool = False
    ) -> Reply:
        """Ask for weights. If the reply is `agreed`, all ranks must now gather them in the way that `key` stands for.

        Otherwise it holds at least one of them. Of several reads, the lowest `order` is served first. A `patient`
        one waits for a late rank until the timeout.
        """
        patience = None if patient else PATIENCE
        return self._ask(_Request(Kind.READ, what, key, ids, amount=amount, order=order, patience=patience))

    def summarize(self, what: str, weight_id: int, statistic: str) -> list[float]:
        """A read of one number from each rank, for which no shard moves."""
        amount = _to_bits(self._server.summarize(weight_id, statistic))
        request = _Request(Kind.READ, what, statistic, [weight_id], statistic, amount, weight_id, patience=PATIENCE)
        return [_from_bits(bits) for bits in self._ask(request).amounts]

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
        return self._ask(_Request(Kind.OFFER if optional else Kind.WRITE, what, key, ids, note, amount))

    def reduce(self, what: str, key: object, *, ready: Sequence[int] = (), amount: int = 0, optional: bool) -> Reply:
        """A part of the training step. The notes hold each rank's `ready`, the gradients that it has to reduce."""
        return self._ask(_Request(Kind.OFFER if optional else Kind.STEP, what, key, note=list(ready), amount=amount))

    def members(self, what: str, key: object, note: object = None) -> dict[int, Any]:
        """The notes of the ranks that are making the same call, by rank. It never fails for lack of them."""
        return self._ask(_Request(Kind.READ, what, ("members", key), note=note, order=LAST, patience=PATIENCE)).notes

    @contextlib.contextmanager
    def join(self, what: str, key: object, note: object = None) -> Iterator[dict[int, Any]]:
        """Yields `members`, who leave the block together and serve each other's reads. If one raises, all do."""
        members = self.members(what, key, note)

        def wait_for_members(failure: str | None) -> dict[int, str | None]:
            request = _Request(Kind.JOIN, what, ("join", key, list(members)), note=failure, size=len(members))
            return self._ask(request).notes if len(members) > 1 else {}

        try:
            yield members
        except Exception as error:
            if not isinstance(error, PeerError):
                wait_for_members(describe(error))
            raise
        self.raise_if_any_failed(what, wait_for_members(None))

    def before_collective(self) -> None:
        """Serve until all ranks have come: once inside a collective, only the slower side group can."""
        if (self.in_lockstep or self.peers_may_read) and not self._inside:
            self.peers_may_read = False
            self._ask(_Request(Kind.COLLECTIVE, "", key="collective"))

    def pause(self) -> None:
        """Before the responder stops for a while: serve a rank that is still reading."""
        if self._responder and not self._someone_paused:  # A paused rank would never answer.
            with contextlib.suppress(ZeroPatchError):
                self._ask(_Request(Kind.OFFER, "disabling the plugin", "pause", patience=PATIENCE))

    def leave(self) -> None:
        """Serve until all ranks have finished."""
        with contextlib.suppress(ZeroPatchError):  # A peer's death is that peer's to report.
            self._ask(_Request(Kind.LEAVE, "finished", key="leave"))

    def raise_if_any_failed(self, what: str, failures: Mapping[int, str | None]) -> None:
        """`failures` holds, by rank, the text of its error or nothing."""
        for rank, failure in failures.items():
            if failure and self.transport:
                raise PeerError(f"{self.transport.names([rank])} failed while {what}: {failure}")

    @property
    def is_agreed(self) -> bool:
        return self._inside > 0

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """A section that all ranks have agreed to run, so that its collectives need no round."""
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1

    @contextlib.contextmanager
    def changing_shards(self, *, after_collective: bool) -> Iterator[None]:
        """Keep the responder from serving shards that the asker's rank has already changed and this one has not.

        `after_collective`: nothing changes before a collective inside the block, as in an optimizer step. A rank that
        waits there for the asker can still serve it.
        """
        self._unsettled.append(self.counter.read() if after_collective else -1)
        try:
            yield
        finally:
            self._unsettled.pop()

    @contextlib.contextmanager
    def watched(self, what: str) -> Iterator[None]:
        """Turn a failed transfer into an error that names the lost rank."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, ZeroPatchError) or "out of memory" in str(error) or not self.transport:
                raise
            raise self.transport.lost_peers(what or "entering a collective", error) from error

    def start_responder(self) -> None:
        if self.transport and not self._responder:
            self._responder = Responder(self.transport, self._answer)
            self._responder.start()

    def stop_responder(self) -> None:
        if self._responder:
            self._responder.stop()
            self._responder = None

    def close(self) -> None:
        self._closed = True
        self.stop_responder()

    def _ask(self, request: _Request) -> Reply:
        """Post `request` round after round, serving others' reads, until it is settled."""
        if not self.transport or self._closed:
            return Reply(True, dict.fromkeys(range(self.size), request.note), [request.amount] * self.size)
        began, limit = time.monotonic(), request.patience or settings.timeout()
        with self._turn, self.agreed(), self.watched(request.what):
            while True:
                alone = self._alone_at is not None and self._alone_at == self.counter.read()
                impatient = time.monotonic() - began > limit or (alone and request.kind == Kind.READ)
                if reply := self._play_round(self.transport, request, impatient, 0 if alone else TICK):
                    return reply

    def _answer(self, knocked_round: int) -> bool:
        """Post for this rank if another waits in a round that it has not entered."""
        if not self.transport or not self._turn.acquire(blocking=False):
            return False
        try:
            if awaited := knocked_round == self._round:
                self._play_round(self.transport, _Request(Kind.ABSENT, ""), False, TICK)
            return awaited
        finally:
            self._turn.release()

    def _play_round(self, transport: Transport, request: _Request, impatient: bool, knock_after: float) -> Reply | None:
        entered = self.counter.read()
        mine = Post(
            request.kind,
            tag=0 if request.kind == Kind.ABSENT else digest((request.key, list(request.ids))),
            note=0 if request.note is None else digest(request.note),
            amount=request.amount,
            order=request.order,
            size=request.size or len(request.ids),
            entered=entered,
            settled=min([entered, *self._unsettled]),
            impatient=impatient,
        )
        posts = transport.exchange(mine, lambda: self._knock(transport), knock_after)
        self._round += 1
        verdicts, served = decide(posts)
        verdict = verdicts[self.rank]
        alike = [rank for rank, post in enumerate(posts) if post.tag == mine.tag]
        gave_up = any(p.kind == Kind.ABSENT for p in posts) and (served is not None or verdict is Verdict.ALONE)
        self._alone_at = entered if gave_up else None
        self._someone_paused = any(
            post.tag == _PAUSE_TAG and outcome is Verdict.ALONE for post, outcome in zip(posts, verdicts, strict=True)
        )

        notes = dict.fromkeys(alike, request.note)
        notes_differ = len({p.note for p, v in zip(posts, verdicts, strict=True) if v is Verdict.AGREED}) > 1
        amounts = [post.amount for post in posts]
        values: dict[int, Tensor] = {}
        if notes_differ or served is not None:
            details = transport.share([request.ids if served == self.rank else [], request.note])
            notes = {rank: details[rank][1] for rank in alike}
            ids, statistic = ([], None) if served is None else details[served]
            if ids and self._can_serve(transport, ids, request):
                if statistic:
                    amounts = transport.share(_to_bits(self._server.summarize(ids[0], statistic)))
                else:
                    keep = set(ids) & set(request.ids) if request.kind == Kind.READ and not request.note else set()
                    values = self._server.serve(ids, self, not in_order(posts), keep)
        if Verdict.FAIL in verdicts:
            call, line = describe_main_thread()
            doings = transport.share(f"{request.what or (f'in {call}' if call else 'elsewhere')} ({line})")
            if verdict is Verdict.FAIL:
                raise self._mismatch(transport, request.kind, doings, alike, impatient)
        if values or served in alike or verdict is not Verdict.WAIT:
            return Reply(verdict is Verdict.AGREED, notes, amounts, values)
        return None

    def _can_serve(self, transport: Transport, ids: list[int], request: _Request) -> bool:
        objections = transport.share(self._server.objection(ids))
        if any(objections) and request.kind == Kind.READ and set(ids) & set(request.ids):
            rank, objection = next((rank, text) for rank, text in enumerate(objections) if text)
            raise UnsupportedError(
                f"{transport.names([self.rank])} is {request.what} ({describe_main_thread()[1]}) without the other "
                f"ranks, but on {transport.names([rank])} {objection}.\nMake this call on every rank."
            )
        return not any(objections)

    def _mismatch(
        self, transport: Transport, kind: Kind, doings: list[str], alike: list[int], timed_out: bool
    ) -> Exception:
        others: dict[str, list[int]] = {}
        for rank, doing in enumerate(doings):
            if rank not in alike:
                others.setdefault(doing, []).append(rank)
        elsewhere = " and ".join(
            f"{transport.names(ranks)} {'is' if len(ranks) == 1 else 'are'} {doing}" for doing, ranks in others.items()
        )
        waited = " after DS_PEFT_PATCH_TIMEOUT seconds" if timed_out else ""
        return RankMismatchError(
            f"{transport.names([self.rank])} is {doings[self.rank]} but{waited} {elsewhere}.\n"
            + _REMEDIES.get(kind, _STEP_REMEDY)
        )

    def _knock(self, transport: Transport) -> None:
        transport.store.set("knock", str(self._round))


def _to_bits(number: float) -> int:
    return struct.unpack("<q", struct.pack("<d", number))[0]


def _from_bits(bits: int) -> float:
    return struct.unpack("<d", struct.pack("<q", bits))[0]
