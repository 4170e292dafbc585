"""What ranks tell each other in a round, and what follows from it: a state machine with no network, clock or thread.

Every rank sees the same posts and `decide` is a pure function of them, so all ranks reach the same decision. `Member`
is all that a rank carries from one round to the next.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeVar

T = TypeVar("T")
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


class Waited(IntEnum):
    BRIEFLY = 0
    ENOUGH = 1  # as long as this request waits for a rank that may only be late
    TOO_LONG = 2  # DS_PEFT_PATCH_TIMEOUT


class Writing(IntEnum):
    NO = 0
    OURS = 1  # a write of the plugin's, which reads only what it is not changing
    FOREIGN = 2  # DeepSpeed's, inside which a user's hook may read anything


class Post(NamedTuple):
    kind: int
    tag: int = 0  # digest of the request: equal tags are the same request
    note: int = 0  # digest of what the rank has to tell those with the same request
    amount: int = 0  # a number for them
    order: int = 0  # of several reads, the lowest is served first
    size: int = 0  # READ: how many parameters. JOIN: how many ranks
    entered: int = 0  # of the collectives that some rank waits for, those that this one has entered
    writing: int = Writing.NO  # all ranks have agreed on a write, and this one has not finished it
    waited: int = Waited.BRIEFLY
    background: int = 0  # a read by another thread than the one that trains, which may be anywhere
    queued: int = 0  # collectives on the data group that it has entered, also those that no rank waits for
    place: int = 0  # digest of its counts on all groups


class Verdict(Enum):
    WAIT = auto()  # post again
    AGREED = auto()  # everyone concerned is here with the same request
    ALONE = auto()  # go on without the others
    FAIL = auto()


class Decision(NamedTuple):
    verdicts: list[Verdict]
    served: int | None = None  # the rank whose read all now serve


@dataclass
class Member:
    writing: Writing = Writing.NO
    # The place at which absent peers were last given up on, and how long this rank had waited. Until
    # either rank moves on, a run of reads does not wait that long for each.
    gave_up: tuple[int, float] | None = None

    def credit(self, place: int) -> float | None:
        return self.gave_up[1] if self.gave_up and self.gave_up[0] == place else None

    def post(self, request: Post) -> Post:
        return request._replace(writing=self.writing)

    def advance(self, posts: Sequence[Post], decision: Decision, rank: int, writes: Writing, seconds: float) -> bool:
        """Take in a round. Returns whether this rank's request is over, in one way or another.

        `writes` is what the request begins if it is agreed, so all ranks begin to write in the same round.
        """
        mine, verdict = posts[rank], decision.verdicts[rank]
        if mine.kind == Kind.ABSENT:
            return False
        if verdict is Verdict.AGREED and writes:
            self.writing = max(self.writing, writes)
        served = mine.kind == Kind.READ and decision.served is not None and posts[decision.served].tag == mine.tag
        served = served and (not mine.size or may_be_served(mine, posts))  # Those who ask who is here leave together.
        without_peers = any(post.kind == Kind.ABSENT for post in posts) and (served or verdict is Verdict.ALONE)
        self.gave_up = (mine.place, seconds) if without_peers else None
        return served or verdict is not Verdict.WAIT


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def in_order(posts: Sequence[Post]) -> bool:
    """Whether the data group may be used: every rank is present and has entered the same collectives."""
    return not any(map(_is_elsewhere, posts)) and len({(post.entered, post.queued) for post in posts}) == 1


def decide(posts: Sequence[Post]) -> Decision:
    first = posts[0]
    same = first.kind != Kind.ABSENT and all(post.tag == first.tag for post in posts)
    if same and (all(post.kind != Kind.READ for post in posts) or in_order(posts)):
        return Decision([Verdict.AGREED] * len(posts))
    cases, counts = _distinct(posts), Counter(post.tag for post in posts)
    verdicts, ready = _for_each(posts, lambda post: _by_itself(post, cases, counts[post.tag])), readers(posts)
    if ready or Verdict.AGREED in verdicts:  # Someone can move on, and may yet come round to what the others want.
        return Decision(verdicts, min(ready, key=lambda rank: (posts[rank].order, posts[rank].size), default=None))
    if elsewhere := [post for post in cases if _is_elsewhere(post)]:
        pairs = zip(posts, verdicts, _for_each(posts, lambda post: _without_peers(post, elsewhere)), strict=True)
        return Decision([own if post.kind == Kind.READ else other for post, own, other in pairs])
    return Decision(verdicts if any(post.kind == Kind.READ for post in posts) else _break_deadlock(posts))


def readers(posts: Sequence[Post]) -> list[int]:
    """The ranks whose reads may be served now."""
    cases = _distinct(posts)
    ready = _for_each(posts, lambda post: post.kind == Kind.READ and may_be_served(post, cases))
    return [rank for rank, is_ready in enumerate(ready) if is_ready]


def _case(post: Post) -> tuple[int, ...]:
    """All of a post that a verdict depends on."""
    return post[:2] + post[4:]


def _distinct(posts: Sequence[Post]) -> list[Post]:
    """A thousand ranks are in only a few states, and each state is compared with all others."""
    return list({_case(post): post for post in posts}.values())


def _for_each(posts: Sequence[Post], rule: Callable[[Post], T]) -> list[T]:
    results = {_case(post): rule(post) for post in _distinct(posts)}
    return [results[_case(post)] for post in posts]


def _is_elsewhere(post: Post) -> bool:
    return post.kind == Kind.ABSENT or bool(post.background)


def _overtaken(post: Post, posts: Sequence[Post]) -> bool:
    """Whether a peer is in a collective that this rank has not entered, and so waits for this rank."""
    return any(other.entered > post.entered for other in posts)


def _by_itself(post: Post, posts: Sequence[Post], alike: int) -> Verdict:
    """What holds for a request whatever the ranks that are not party to it do."""
    if post.kind == Kind.JOIN and alike == post.size:
        return Verdict.AGREED
    if post.kind != Kind.READ or may_be_served(post, posts):
        return Verdict.WAIT
    # A hook that reads halfway through a step can be served only by ranks that are at the same point of it.
    in_step = post.writing == Writing.FOREIGN and not post.background
    passed = in_step and (_overtaken(post, posts) or not all(other.writing for other in posts))
    return Verdict.FAIL if passed or post.waited == Waited.TOO_LONG else Verdict.WAIT


def may_be_served(reader: Post, posts: Sequence[Post]) -> bool:
    if reader.size and any(post.writing for post in posts):
        if reader.background or not reader.writing:
            return False
        if reader.writing == Writing.FOREIGN:
            return all(post.writing and not _is_elsewhere(post) for post in posts)
    # A rank that is merely late may be about to change its shards, so each must be known to be past the reader's line.
    absent = [post for post in posts if (post.kind == Kind.ABSENT if reader.background else _is_elsewhere(post))]
    return bool(reader.waited) or all(post.entered > reader.entered for post in absent)


def _without_peers(post: Post, posts: Sequence[Post]) -> Verdict:
    overtaken, expired = _overtaken(post, posts), post.waited == Waited.TOO_LONG
    if post.kind in (Kind.OFFER, Kind.COLLECTIVE, Kind.LEAVE) and (overtaken or post.waited):
        return Verdict.ALONE
    if post.kind in (Kind.JOIN, Kind.WRITE) and (overtaken or expired):
        return Verdict.FAIL
    # Every job makes steps, and a thread of its own may run a collective ahead for a moment.
    return Verdict.FAIL if post.kind == Kind.STEP and ((overtaken and post.waited) or expired) else Verdict.WAIT


def _break_deadlock(posts: Sequence[Post]) -> list[Verdict]:
    """All are here and each waits for another. Those who lose least give way; the rest keep waiting."""
    first = [max(posts, key=lambda post: post.entered)]
    for gives_way, verdict in (
        ([p.kind == Kind.OFFER or (p.kind == Kind.COLLECTIVE and _overtaken(p, first)) for p in posts], Verdict.ALONE),
        ([p.kind == Kind.WRITE for p in posts], Verdict.FAIL),
    ):
        if any(gives_way):
            return [verdict if yields else Verdict.WAIT for yields in gives_way]
    return [Verdict.WAIT if post.kind == Kind.LEAVE else Verdict.FAIL for post in posts]
