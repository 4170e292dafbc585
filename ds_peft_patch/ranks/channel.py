"""Rounds: how a rank asks the others for something, and serves them while it waits."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from ds_peft_patch import settings
from ds_peft_patch.errors import PeerError, RankMismatchError, UnsupportedError, ZeroPatchError
from ds_peft_patch.ranks.link import TICK, Link
from ds_peft_patch.ranks.protocol import Kind, Post, Verdict, decide, digest, in_order
from ds_peft_patch.ranks.whereabouts import Odometer, describe_main_thread

PATIENCE = 3.0  # seconds that a read waits for ranks that may just be slow, before their attendants serve it
_IDLE_POLL = 0.1

_REMEDIES = {
    Kind.WRITE: "Each rank holds a part of these weights, so make this call on every rank.",
    Kind.JOIN: "Keep collectives of your own out of this call, or make them on every rank.",
}
_STEP_REMEDY = "Every rank must make the same backward, step and collective calls: give each as many batches."


class Server(Protocol):
    """The owner of the shards."""

    def objection(self, ids: Sequence[int]) -> str:
        """Why this rank cannot serve these parameters, or ""."""

    def serve(self, ids: Sequence[int], channel: Channel, aside: bool, keep: set[int]) -> dict[int, Tensor]:
        """Join a gather, on the side line if `aside`, and return the values in `keep`."""


@dataclass
class Request:
    kind: Kind
    what: str  # for errors; completes "rank 0 is ..."
    key: object = None  # ranks with equal keys and ids want the same
    ids: Sequence[int] = ()
    note: Any = None
    amount: int = 0
    order: int = 0
    size: int = 0


@dataclass
class Reply:
    agreed: bool = False  # every rank concerned made this request, and may now run collectives for it
    notes: dict[int, Any] = field(default_factory=dict)  # by rank, of those that made this request
    amounts: list[int] = field(default_factory=list)
    values: dict[int, Tensor] = field(default_factory=dict)  # by id: all or part of a read that was served


class Channel:
    """One for each set of ranks that shares parameters. Without a link, ranks are taken to do the same."""

    def __init__(self, ranks: tuple[int, ...], rank: int, group: Any, link: Link | None, server: Server) -> None:
        self.rank, self.size, self.group, self.link = rank, len(ranks), group, link
        self.odometer = Odometer(ranks)
        self.in_lockstep = False  # whether this rank serves before each collective
        self.peers_may_read = False  # the same for the next collective only
        self._server = server
        self._turn = threading.Lock()  # held by whichever thread speaks for this rank
        self._round = 0
        self._inside = 0  # depth of sections in which ranks are known to do the same
        self._unsettled: list[int] = []
        self._alone_at: int | None = None  # odometer reading at which peers were last given up on
        self._closed = threading.Event()
        self._attendant = threading.Thread(target=self._attend, name="ds_peft_patch attendant", daemon=True)
        if link:
            self._attendant.start()

    def ask(self, request: Request) -> Reply:
        """Post `request` round after round, serving others' reads, until it is settled."""
        if not self.link or self._closed.is_set():
            notes = dict.fromkeys(range(self.size), request.note)
            return Reply(True, notes, [request.amount] * self.size)
        began, limit = time.monotonic(), PATIENCE if request.kind == Kind.READ else settings.timeout()
        with self._turn, self.agreed(), self.watched(request.what):
            while True:
                alone = self._alone_at is not None and self._alone_at == self.odometer.read()
                impatient = time.monotonic() - began > limit or (alone and request.kind == Kind.READ)
                if reply := self._play_round(self.link, request, impatient, 0 if alone else TICK):
                    return reply

    def before_collective(self) -> None:
        """Serve until all ranks have come: once inside a collective, only the slower side line can."""
        if (self.in_lockstep or self.peers_may_read) and not self._inside:
            self.peers_may_read = False
            self.ask(Request(Kind.COLLECTIVE, "", key="collective"))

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
        """Keep the attendant from serving shards that the asker's rank has already changed and this one has not.

        `after_collective`: nothing changes before a collective inside the block, as in an optimizer step. A rank that
        waits there for the asker can still serve it.
        """
        self._unsettled.append(self.odometer.read() if after_collective else -1)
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
            if isinstance(error, ZeroPatchError) or "out of memory" in str(error) or not self.link:
                raise
            raise self.link.lost_peers(what or "entering a collective", error) from error

    def close(self) -> None:
        self._closed.set()
        if self._attendant.is_alive():
            self._attendant.join(2)  # A daemon thread that is inside torch at exit can abort the process.

    def _play_round(self, link: Link, request: Request, impatient: bool, knock_after: float) -> Reply | None:
        entered = self.odometer.read()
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
        posts = link.exchange(mine, lambda: self._knock(link), knock_after)
        self._round += 1
        verdicts, served = decide(posts)
        verdict = verdicts[self.rank]
        alike = [rank for rank, post in enumerate(posts) if post.tag == mine.tag]
        gave_up = any(p.kind == Kind.ABSENT for p in posts) and (served is not None or verdict is Verdict.ALONE)
        self._alone_at = entered if gave_up else None

        notes = dict.fromkeys(alike, request.note)
        notes_differ = len({p.note for p, v in zip(posts, verdicts, strict=True) if v is Verdict.AGREED}) > 1
        values: dict[int, Tensor] = {}
        if notes_differ or served is not None:
            details = link.share([request.ids if served == self.rank else [], request.note])
            notes = {rank: details[rank][1] for rank in alike}
            if served is not None:
                values = self._serve(link, details[served][0], request, aside=not in_order(posts))
        if Verdict.FAIL in verdicts:
            call, line = describe_main_thread()
            doings = link.share(f"{request.what or (f'in {call}' if call else 'elsewhere')} ({line})")
            if verdict is Verdict.FAIL:
                raise self._mismatch(link, request.kind, doings, alike, impatient)
        if values or served in alike or verdict is not Verdict.WAIT:
            return Reply(verdict is Verdict.AGREED, notes, [post.amount for post in posts], values)
        return None

    def _serve(self, link: Link, ids: list[int], request: Request, aside: bool) -> dict[int, Tensor]:
        if not ids:
            return {}
        keep = set(ids) & set(request.ids) if request.kind == Kind.READ else set()
        objections = link.share(self._server.objection(ids))
        if not any(objections):
            return self._server.serve(ids, self, aside, keep)
        if keep:
            rank, objection = next((rank, text) for rank, text in enumerate(objections) if text)
            raise UnsupportedError(
                f"{link.names([self.rank])} is {request.what} ({describe_main_thread()[1]}) without the other ranks, "
                f"but on {link.names([rank])} {objection}.\nMake this call on every rank."
            )
        return {}

    def _mismatch(self, link: Link, kind: Kind, doings: list[str], alike: list[int], timed_out: bool) -> Exception:
        others: dict[str, list[int]] = {}
        for rank, doing in enumerate(doings):
            if rank not in alike:
                others.setdefault(doing, []).append(rank)
        elsewhere = " and ".join(
            f"{link.names(ranks)} {'is' if len(ranks) == 1 else 'are'} {doing}" for doing, ranks in others.items()
        )
        waited = " after DS_PEFT_PATCH_TIMEOUT seconds" if timed_out else ""
        return RankMismatchError(
            f"{link.names([self.rank])} is {doings[self.rank]} but{waited} {elsewhere}.\n"
            + _REMEDIES.get(kind, _STEP_REMEDY)
        )

    def _knock(self, link: Link) -> None:
        link.store.set("knock", str(self._round))

    def _attend(self) -> None:
        """Post for this rank whenever another has knocked and the rank itself is elsewhere."""
        link, pause = self.link, _IDLE_POLL
        assert link
        while not self._closed.wait(pause):
            pause = min(pause * 1.3, _IDLE_POLL)
            try:
                knock, lost = link.store.multi_get(["knock", "lost"])
                if lost:
                    link.answer_roll_call()
                    return
                if self._turn.acquire(blocking=False):
                    try:
                        if int(knock) == self._round:
                            self._play_round(link, Request(Kind.ABSENT, ""), False, TICK)
                            pause = 0.001  # One read is seldom the last.
                    finally:
                        self._turn.release()
            except RuntimeError:  # A peer or the store is gone. The main thread finds out when it needs them.
                with contextlib.suppress(RuntimeError):
                    link.answer_roll_call()
                return


def raise_if_any_failed(channel: Channel, what: str, failures: dict[int, Any]) -> None:
    """`failures` holds, by rank, the text of its error or nothing."""
    for rank, failure in failures.items():
        if failure and channel.link:
            raise PeerError(f"{channel.link.names([rank])} failed while {what}: {failure}")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
