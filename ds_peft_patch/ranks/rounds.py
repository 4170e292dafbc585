"""Playing the protocol's rounds over a transport: asking for something, and serving the others meanwhile."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.distributed import GroupMember, ProcessGroup, get_process_group_ranks

from ds_peft_patch.errors import RankMismatchError, UnsupportedError, ZeroPatchError, is_out_of_memory, warn_once
from ds_peft_patch.ranks import signals, threads
from ds_peft_patch.ranks.counter import CollectiveCounter, Counts, Position, ahead, entered_by_all, progress
from ds_peft_patch.ranks.protocol import (
    Decision,
    Kind,
    Member,
    Post,
    Verdict,
    Waited,
    Writing,
    decide,
    digest,
    in_order,
    readers,
)
from ds_peft_patch.ranks.threads import thread
from ds_peft_patch.ranks.transport import TICK, Transport
from ds_peft_patch.ranks.turns import Turns
from ds_peft_patch.ranks.watchdog import Watchdog

_THREAD_GRACE = 60.0  # seconds in which another thread of this rank may yet enter a collective that a peer waits in
PAUSE = "pause"  # the key with which a rank stops answering
_PAUSE_TAG = digest((PAUSE, []))
_CHANGES = (Kind.OFFER, Kind.WRITE, Kind.STEP)
_REMEDIES = {
    Kind.READ: "Weights that a step is changing can be read only by all ranks together. Read them after the step.",
    Kind.WRITE: "Each rank holds a part of these weights, so make this call on every rank.",
    Kind.JOIN: "Keep collectives of your own out of this call, or make them on every rank.",
}
_STEP_REMEDY = (
    "Every rank must make the same backward, step and collective calls: give each as many batches. "
    "Without lockstep, a forward that only some ranks make needs torch.no_grad()."
)


class Route(NamedTuple):
    """To whom shards travel on the side channel. Without a route they go to all ranks, on the data group."""

    readers: Sequence[int]
    entered: Counts  # the collectives that all the readers have entered


class Transfer(Protocol):
    def start(self) -> None: ...

    def wait(self) -> None: ...

    def values(self) -> dict[int, Tensor]: ...


class Server(Protocol):
    """The owner of the shards."""

    prefers_group: bool  # whether the data group is the faster way even to a single reader

    def objection(self, ids: Sequence[int]) -> str:
        """Why this rank cannot serve these weights, or ""."""

    def prepare(self, ids: Sequence[int], route: Route | None) -> Transfer:
        """Take the memory for a transfer."""

    def summarize(self, weight_id: int, statistic: str, entered: Counts | None) -> Any:
        """A number or a list for this rank's shard, for itself or for a reader that has entered these collectives."""

    def stop(self) -> None:
        """Free what is kept only for other ranks."""


@dataclass
class Request:
    kind: Kind
    what: str  # for errors; completes "rank 0 is ..."
    key: object = None  # ranks with equal keys and ids want the same
    ids: Sequence[int] = ()
    note: object = None  # in a read of weights, the statistic that is wanted in their place
    amount: int = 0
    order: int = 0
    size: int = 0
    patience: float | None = None  # seconds to wait for ranks that may be late, if not DS_PEFT_PATCH_TIMEOUT
    meanwhile: Callable[[], object] | None = None  # done while each post travels. It must neither wait nor fail


@dataclass
class Reply:
    agreed: bool = False  # every rank concerned made this request, and may now run collectives for it
    notes: dict[int, Any] = field(default_factory=dict)  # JSON values by rank, of those that made this request
    amounts: list[int] = field(default_factory=list)
    summaries: list[Any] = field(default_factory=list)  # by rank, for a read of a statistic that was served
    values: dict[int, Tensor] = field(default_factory=dict)  # by id: all or part of a read that was served
    collect: Callable[[], dict[int, Tensor]] | None = None  # gives them. It may lack memory, so not inside a round
    in_order: bool = True  # every rank was present, and had entered the same collectives


class Rounds:
    """Without a transport, all ranks are taken to ask for the same."""

    server: Server

    def __init__(self, group: ProcessGroup, transport: Transport | None) -> None:
        self.rank, self.size, self.group, self.transport = group.rank(), group.size(), group, transport
        self.counter = CollectiveCounter(tuple(get_process_group_ranks(group)))
        self.member, self.turns = Member(), Turns()
        self.watchdog = Watchdog(transport, self.counter) if transport else None
        self.someone_paused = False  # whether the last round let a rank stop answering without the others
        self.closed = False
        self.has_served = False  # whether a round has found ranks doing different things
        self._pid = os.getpid()
        self._round = 0

    def ask(self, request: Request) -> Reply:
        """Post `request` round after round, serving others' reads, until it is settled."""
        self.refuse_fork(request.what)
        writes = thread.writes if request.kind in _CHANGES else Writing.NO
        background = request.kind == Kind.READ and threads.is_background_thread()
        # The training thread counts on, so only what had begun before this read shows a peer to be past it.
        position = self.counter.position()
        credit = self.member.credit(_place(position)) if request.kind == Kind.READ else None
        began, ping_after = time.monotonic() - (credit or 0), TICK if credit is None and not background else 0
        with signals.deferred(), self.watchdog.waiting(request.what) if self.watchdog else contextlib.nullcontext():
            while True:
                self.turns.take(to_write=bool(writes))
                try:
                    if not self.transport or self.closed:
                        self.member.writing = max(self.member.writing, Writing(writes))
                        return Reply(True, dict.fromkeys(range(self.size), request.note), [request.amount] * self.size)
                    seconds = time.monotonic() - began
                    mine = self._post(request, position, seconds, background)
                    reply, moved = self._play(request, mine, position, Writing(writes), seconds, ping_after)
                finally:
                    self.turns.give_back()
                if reply:
                    reply.values, reply.collect = reply.collect() if reply.collect else {}, None
                    return reply
                if moved:  # The others are busy, not gone.
                    began = time.monotonic()
                if not self.member.writing:
                    signals.run_pending()
                position = position if background else self.counter.position()

    def answer(self) -> None:
        """Post for this rank if another waits in a round that it has not entered."""
        assert self.transport and self.watchdog
        self.watchdog.check()
        if self.turns.take_if_free():
            try:
                self.transport.links.admit()
                if self.transport.gossip.pinged == self._round:
                    absent, position = Request(Kind.ABSENT, ""), self.counter.position()
                    self._play(absent, self._post(absent, position, 0, False), position, Writing.NO, 0, TICK)
            finally:
                self.turns.give_back()

    def refuse_fork(self, what: str) -> None:
        if self.size > 1 and os.getpid() != self._pid:
            raise UnsupportedError(
                f"a forked process, such as a DataLoader worker, is {what or 'waiting for the ranks'}. That needs the "
                "other ranks' shards, and a fork has no connection to them.\nRun the model in the rank's own process: "
                "set num_workers=0, or call it in the training loop."
            )

    @contextlib.contextmanager
    def watched(self, what: str) -> Iterator[None]:
        """Turn a failed transfer into an error that names the lost rank. The others get one too, and do not hang."""
        try:
            yield
        except ZeroPatchError:
            raise
        except RuntimeError as error:
            if not self.transport or is_out_of_memory(error):
                raise
            raise self.transport.lost_peers(what or "entering a collective", error) from error

    def _post(self, request: Request, position: Position, seconds: float, background: bool) -> Post:
        assert self.transport
        timeout = self.transport.timeout()
        waited = Waited((seconds >= min(request.patience or timeout, timeout)) + (seconds >= timeout))
        return self.member.post(
            Post(
                request.kind,
                tag=0 if request.kind == Kind.ABSENT else digest((request.key, list(request.ids))),
                note=0 if request.note is None else digest(request.note),
                amount=request.amount,
                order=request.order,
                size=request.size or len(request.ids),
                waited=waited,
                background=background,
                place=_place(position),
            )
        )

    def _play(
        self, request: Request, mine: Post, position: Position, writes: Writing, seconds: float, ping_after: float
    ) -> tuple[Reply | None, bool]:
        """One round. Returns the reply, if there is one yet, and whether it served a read."""
        transport, repeated = self.transport, self.member.credit(mine.place) is not None
        assert transport
        # A responder that finds a rank gone leaves the telling to whoever next needs that rank.
        watched = contextlib.nullcontext() if mine.kind == Kind.ABSENT else self.watched(request.what)
        with watched, transport.in_round():
            posts = transport.exchange(mine, self._keep_waiting, ping_after, request.meanwhile)
            positions = [position] * self.size
            if any(post.place != mine.place for post in posts):
                positions = [Position(*each) for each in transport.share(self._hopeful(position, mine, seconds))]
                posts = self._placed(posts, positions)
            self._round += 1
            verdicts, served = decision = decide(posts)
            over = self.member.advance(posts, decision, self.rank, writes, seconds)
            self.someone_paused = any(
                post.tag == _PAUSE_TAG and verdict is Verdict.ALONE
                for post, verdict in zip(posts, verdicts, strict=True)
            )
            reply, objection = self._follow_up(transport, request, posts, positions, decision)
            doings = transport.share(threads.doing(request.what)) if Verdict.FAIL in verdicts else []
        self.has_served = self.has_served or served is not None
        if served is not None and self.watchdog:
            self.watchdog.note_progress()
        if objection:
            raise UnsupportedError(objection)
        if verdicts[self.rank] is Verdict.FAIL:
            raise self._mismatch(transport, request.kind, doings, list(reply.notes), mine.waited == Waited.TOO_LONG)
        if over and served is not None and mine.waited and not repeated:
            self._warn_of_absence(transport, posts)
        return reply if over or reply.collect else None, served is not None

    def _hopeful(self, position: Position, mine: Post, seconds: float) -> Position:
        """A request that would fail does not count on a peer's waiting in vain, if another thread here may join it."""
        if mine.kind not in (Kind.WRITE, Kind.STEP, Kind.JOIN):
            return position
        # A thread that has ended since this rank posted may have joined it already.
        if (seconds < _THREAD_GRACE and threads.are_others()) or self.counter.position().entered != position.entered:
            return self.counter.with_threads(position, but=[self.group, GroupMember.WORLD])
        return position

    def _placed(self, posts: list[Post], positions: list[Position]) -> list[Post]:
        """Posts of ranks that have entered different collectives.

        Equal calls are not the same one if a collective lies between them. On gloo its rank would not have got here.
        NCCL only queues it, and would pair it with the first collective that the others make for their call.
        """
        queued = [position.entered.get(self.group.group_name, 0) for position in positions]
        posts = [p._replace(entered=n, queued=q) for p, n, q in zip(posts, progress(positions), queued, strict=True)]
        meetings = {post for post in posts if post.kind in _CHANGES or (post.kind == Kind.READ and not post.size)}
        if len({post.tag for post in meetings}) == len({(post.tag, post.place) for post in meetings}):
            return posts
        least = min(queued) if any(post.kind == Kind.STEP for post in meetings) else max(queued)
        leads = [leads or count > least for leads, count in zip(ahead(positions), queued, strict=True)]
        return [
            post._replace(tag=-1 - rank, order=post.order + 1) if leads[rank] and post in meetings else post
            for rank, post in enumerate(posts)
        ]

    def _follow_up(
        self, transport: Transport, request: Request, posts: list[Post], positions: list[Position], decision: Decision
    ) -> tuple[Reply, str]:
        """The exchanges that a decision calls for. Returns what they bring, and why this rank's read was not served."""
        (verdicts, served), mine = decision, posts[self.rank]
        alike = [rank for rank, post in enumerate(posts) if post.tag == mine.tag]
        reply = Reply(verdicts[self.rank] is Verdict.AGREED, dict.fromkeys(alike, request.note))
        reply.amounts, reply.in_order = [post.amount for post in posts], in_order(posts)
        if served is None and len({p.note for p, v in zip(posts, verdicts, strict=True) if v is Verdict.AGREED}) < 2:
            return reply, ""
        details = transport.share([request.ids if served == self.rank else [], request.note])
        reply.notes = {rank: details[rank][1] for rank in alike}
        ids, statistic = ([], "") if served is None else details[served]
        if served is None or not ids:
            return reply, ""
        group = [rank for rank in readers(posts) if posts[rank].tag == posts[served].tag]
        route = Route(group, entered_by_all([positions[rank] for rank in group]))
        return reply, self._serve(transport, request, readers(posts), route, (ids, statistic), reply)

    def _serve(
        self,
        transport: Transport,
        request: Request,
        ready: list[int],
        by_host: Route,
        subject: tuple[list[int], str],
        reply: Reply,
    ) -> str:
        ids, statistic = subject
        wanted = set(ids) & set(request.ids) if request.kind == Kind.READ else set()
        # Where several ranks read, another's request may overlap this one. If a device is full, the host's way is left.
        routes: list[Route | None] = [None] if reply.in_order and (len(ready) > 1 or self.server.prefers_group) else []
        for route in [*routes, by_host]:
            transfer, objection = self._prepare(ids, route, moves=not statistic)
            if objections := {rank: text for rank, text in enumerate(transport.share(objection)) if text}:
                continue
            if not transfer:
                reply.summaries = transport.share(self.server.summarize(ids[0], statistic, by_host.entered))
                return ""
            transfer.start()
            transfer.wait()
            # A read that still has to wait, for a late rank or a write, cannot take these values as its own.
            if wanted and not request.note and self.rank in (route.readers if route else ready):
                reply.collect = functools.partial(_values_of, transfer, wanted)
            return ""
        rank, text = min(objections.items())
        me = f"{transport.names([self.rank])} is {threads.doing(request.what)} without the other ranks"
        return f"{me}, but on {transport.names([rank])} {text}.\nMake this call on every rank." if wanted else ""

    def _prepare(self, ids: list[int], route: Route | None, *, moves: bool) -> tuple[Transfer | None, str]:
        if (objection := self.server.objection(ids)) or not moves:
            return None, objection
        try:
            return self.server.prepare(ids, route), ""
        except RuntimeError as error:
            return None, f"there is no memory to serve it ({error})"

    def _keep_waiting(self) -> None:
        assert self.transport and self.watchdog
        self.transport.gossip.tell("ping", self._round)
        self.watchdog.check()

    def _warn_of_absence(self, transport: Transport, posts: list[Post]) -> None:
        mine = posts[self.rank]
        if late := [rank for rank, p in enumerate(posts) if p.kind == Kind.ABSENT and p.entered <= mine.entered]:
            warn_once(
                f"{transport.names([self.rank])} ({threads.whereabouts()[1]}) has stopped waiting for "
                f"{transport.names(late)}, and reads the shards there as they are now. To spare the wait, have ranks "
                "wait for each other in dist.barrier()."
            )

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


def _place(position: Position) -> int:
    return digest(sorted(entry for entry in position.entered.items() if entry[1]))


def _values_of(transfer: Transfer, wanted: set[int]) -> dict[int, Tensor]:
    return {key: value for key, value in transfer.values().items() if key in wanted}


def to_bits(number: float) -> int:
    return struct.unpack("<q", struct.pack("<d", number))[0]


def from_bits(bits: int) -> float:
    return struct.unpack("<d", struct.pack("<q", bits))[0]
