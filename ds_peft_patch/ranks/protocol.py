"""What ranks tell each other in a round, and what follows from it.

Every rank sees the same posts and `decide` is a pure function of them, so all ranks reach the same decision.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

LAST = 2**62  # an `order` that lets every other read go first


class Kind(IntEnum):
    ABSENT = auto()  # posted by a rank's responder thread, as the rank itself is elsewhere
    READ = auto()  # needs the others' shards, not their presence
    OFFER = auto()  # would like all ranks to do the same, and can do without
    WRITE = auto()  # needs all ranks; if they are elsewhere, this rank is at fault
    STEP = auto()  # needs all ranks; if they are elsewhere, the job is broken
    COLLECTIVE = auto()  # is about to enter one of torch's collectives
    JOIN = auto()  # waits for `size` ranks that began something together
    LEAVE = auto()  # has finished, and stays to serve the others


class Post(NamedTuple):
    kind: int
    tag: int = 0  # digest of the request: equal tags are the same request
    note: int = 0  # digest of what the rank has to tell those with the same request
    amount: int = 0  # a number for them
    order: int = 0  # of several reads, the lowest is served first
    size: int = 0  # READ: how many parameters. JOIN: how many ranks
    entered: int = 0  # collectives that the rank has entered
    settled: int = 0  # its shards hold every write that had begun before this many collectives
    impatient: int = 0  # it has waited long enough for absent ranks


class Verdict(Enum):
    WAIT = auto()  # post again
    AGREED = auto()  # everyone concerned is here with the same request
    ALONE = auto()  # go on without the others
    FAIL = auto()


class Decision(NamedTuple):
    verdicts: list[Verdict]
    served: int | None = None  # the rank whose read all now serve


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def in_order(posts: Sequence[Post]) -> bool:
    """Whether the data group may be used: every rank is present and has entered the same collectives."""
    return all(post.kind != Kind.ABSENT and post.entered == posts[0].entered for post in posts)


def decide(posts: Sequence[Post]) -> Decision:
    first = posts[0]
    same = first.kind != Kind.ABSENT and all(post.tag == first.tag for post in posts)
    if same and (first.kind != Kind.READ or in_order(posts)):
        return Decision([Verdict.AGREED] * len(posts))
    joined = [p.kind == Kind.JOIN and sum(q.tag == p.tag for q in posts) == p.size for p in posts]
    readers = [rank for rank, post in enumerate(posts) if post.kind == Kind.READ]
    if readers or any(joined):  # Someone can move on, and may yet come round to what the others want.
        return Decision([Verdict.AGREED if done else Verdict.WAIT for done in joined], _next_read(posts, readers))
    if any(post.kind == Kind.ABSENT for post in posts):
        return Decision([_without_peers(post, posts) for post in posts])
    return Decision(_break_deadlock(posts))


def _overtaken(post: Post, posts: Sequence[Post]) -> bool:
    """Whether a peer is in a collective that this rank has not entered, and so waits for this rank."""
    return any(other.entered > post.entered for other in posts)


def _next_read(posts: Sequence[Post], readers: list[int]) -> int | None:
    absent = [post for post in posts if post.kind == Kind.ABSENT]
    for rank in sorted(readers, key=lambda rank: (posts[rank].order, posts[rank].size)):
        reader = posts[rank]
        if any(post.settled < reader.entered for post in absent):
            continue  # That rank has yet to finish a step or a write that the reader has behind it.
        if not absent or reader.impatient or _overtaken(reader, absent):
            return rank
    return None


def _without_peers(post: Post, posts: Sequence[Post]) -> Verdict:
    overtaken = _overtaken(post, posts)
    if post.kind in (Kind.OFFER, Kind.COLLECTIVE, Kind.LEAVE) and (overtaken or post.impatient):
        return Verdict.ALONE
    if post.kind in (Kind.STEP, Kind.JOIN, Kind.WRITE) and overtaken:
        return Verdict.FAIL
    return Verdict.FAIL if post.kind == Kind.WRITE and post.impatient else Verdict.WAIT


def _break_deadlock(posts: Sequence[Post]) -> list[Verdict]:
    """All are here and each waits for another. Those who lose least give way; the rest keep waiting."""
    for gives_way, verdict in (
        ([p.kind == Kind.OFFER or (p.kind == Kind.COLLECTIVE and _overtaken(p, posts)) for p in posts], Verdict.ALONE),
        ([p.kind == Kind.WRITE for p in posts], Verdict.FAIL),
    ):
        if any(gives_way):
            return [verdict if yields else Verdict.WAIT for yields in gives_way]
    return [Verdict.WAIT if post.kind == Kind.LEAVE else Verdict.FAIL for post in posts]
