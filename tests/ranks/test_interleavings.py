"""The protocol's state machine under every interleaving of short programs, with no network and no clock.

Only the scheduling is simulated: `decide` and `Member` are the real ones. No read ever runs out of patience here, so
each program must get to its end by proof alone.
"""

import itertools
from typing import NamedTuple

import pytest

from ds_peft_patch.ranks import protocol
from ds_peft_patch.ranks.protocol import Kind, Member, Post, Verdict, Waited, Writing

# What a line of a program asks for, the write that it begins, and what the rank then does if all agree.
REQUESTS = {
    "read a": (Kind.READ, Writing.NO, ("gather",)),
    "read b": (Kind.READ, Writing.NO, ("gather",)),
    "write": (Kind.WRITE, Writing.OURS, ("half", "half", "written")),
    "offer": (Kind.OFFER, Writing.OURS, ("half", "half", "written")),
    "step": (Kind.STEP, Writing.FOREIGN, ("reduce", "half", "half", "written")),
    "serve, then barrier": (Kind.COLLECTIVE, Writing.NO, ("barrier",)),
    "leave": (Kind.LEAVE, Writing.NO, ()),
}
COLLECTIVES = ("barrier", "gather", "reduce")
LINES = ["read a", "read b", "write", "offer", "step", "serve, then barrier", "barrier", "thread"]


def at(count):
    return {"entered": count, "place": count}


class Rank(NamedTuple):
    todo: tuple
    entered: tuple = ()  # the collectives so far; the rank is blocked in the last until all have entered it
    version: int = 0  # of its shards; odd while they are half written
    writing: Writing = Writing.NO
    asking: bool = False  # whether it has posted for its current line
    unread: int = 0  # reads that a saving thread has yet to make
    pinned: int | None = None  # the version that this thread is saving, once it has begun
    read_from: int | None = None  # the count of collectives at which its current read began


def is_blocked(rank, ranks):
    return any(len(other.entered) < len(rank.entered) for other in ranks)


def local_moves(rank, ranks):
    line, rest = (rank.todo[0], rank.todo[1:]) if rank.todo and not is_blocked(rank, ranks) else (None, ())
    if line in COLLECTIVES:
        yield rank._replace(todo=rest, entered=(*rank.entered, line))
    elif line in ("half", "by hand"):
        yield rank._replace(todo=rest, version=rank.version + (1 if line == "half" else 2))
    elif line == "written":
        yield rank._replace(todo=rest, writing=Writing.NO)
    elif line == "thread" and not rank.unread:
        yield rank._replace(todo=rest, unread=2)
    if rank.unread and rank.pinned is None and not rank.writing:
        yield rank._replace(pinned=rank.version)
    if rank.asking and rank.pinned is not None and REQUESTS[rank.todo[0]][1]:
        yield rank._replace(asking=False)  # A writer steps back for the thread.
    if rank.pinned is not None and rank.read_from is None:
        yield rank._replace(read_from=len(rank.entered))


def possible_posts(rank, ranks):
    if not rank.asking and rank.read_from is None:  # Otherwise the responder may never get a turn.
        yield Post(Kind.ABSENT, **at(len(rank.entered)))
    line = rank.todo[0] if rank.todo and not is_blocked(rank, ranks) else None
    if (
        line in REQUESTS
        and not (line == "leave" and rank.unread)
        and not (REQUESTS[line][1] and rank.pinned is not None)
    ):
        kind = REQUESTS[line][0]
        waited = Waited.ENOUGH if kind == Kind.STEP else Waited.BRIEFLY  # its few seconds of grace
        tag = list(REQUESTS).index(line) + 1
        yield Post(kind, tag, order=tag, size=int(kind == Kind.READ), **at(len(rank.entered)), waited=waited)
    if rank.read_from is not None:
        yield Post(Kind.READ, 1, order=1, size=1, **at(rank.read_from), background=1)


def after_round(ranks, requests):
    """The ranks' next states, or None if the job stops with an error."""
    members = [Member(rank.writing) for rank in ranks]
    posts = [member.post(request) for member, request in zip(members, requests, strict=True)]
    decision, result = protocol.decide(posts), []
    for index, (rank, member, post) in enumerate(zip(ranks, members, posts, strict=True)):
        _, writes, together = REQUESTS[rank.todo[0]] if post.kind != Kind.ABSENT and not post.background else (0, 0, ())
        verdict = decision.verdicts[index]
        if not member.advance(posts, decision, index, writes, 0):
            result.append(rank._replace(asking=rank.asking or not (post.background or post.kind == Kind.ABSENT)))
            continue
        if post.kind == Kind.READ:
            assert verdict is not Verdict.FAIL
            seen = {other.version for other in ranks}
            assert seen == {rank.pinned if post.background else rank.version}, "a read mixes steps"
            assert not seen.pop() % 2, "a read of a half-written step"
        if post.background:
            rank = rank._replace(
                unread=rank.unread - 1, read_from=None, pinned=rank.pinned if rank.unread > 1 else None
            )
        elif verdict is Verdict.FAIL and post.kind != Kind.WRITE:  # A program may catch a refused write.
            return None
        else:
            follows = together if verdict is Verdict.AGREED or post.kind == Kind.COLLECTIVE else ()
            rank = rank._replace(todo=follows + rank.todo[1:], writing=member.writing, asking=False)
        result.append(rank)
    return tuple(result)


def explore(programs):
    """Check every reachable state. Returns whether some interleaving stops with an error, or leaves a write out."""
    start = tuple(Rank((*program, "leave")) for program in programs)
    sources, pending, ends, stops = {start: []}, [start], [], False
    while pending:
        ranks = pending.pop()
        assert all(len(set(names)) == 1 for names in zip(*(rank.entered for rank in ranks), strict=False)), programs
        if any(not rank.todo for rank in ranks):  # Once a rank has gone, the backend reports it to whoever waits.
            ends.append(ranks)
            stops |= any(rank.todo for rank in ranks)
            continue
        moves = [
            (*ranks[:index], moved, *ranks[index + 1 :])
            for index, rank in enumerate(ranks)
            for moved in local_moves(rank, ranks)
        ]
        moves += [after_round(ranks, posts) for posts in itertools.product(*(possible_posts(r, ranks) for r in ranks))]
        for following in moves:
            if following is None:
                ends.append(ranks)
                stops = True
            elif following not in sources:
                sources[following] = [ranks]
                pending.append(following)
            else:
                sources[following].append(ranks)
    can_end = set(ends)
    for ranks in ends:
        ends += [source for source in sources[ranks] if source not in can_end and not can_end.add(source)]
    assert len(can_end) == len(sources), f"a deadlock in {programs}: {next(s for s in sources if s not in can_end)}"
    return stops


def programs_up_to(length, lines=LINES):
    return [program for size in range(length + 1) for program in itertools.product(lines, repeat=size)]


@pytest.mark.parametrize(("ranks", "length"), [(2, 2), (3, 1)])
def test_any_programs_neither_deadlock_nor_read_half_a_step(ranks, length):
    outcomes = {
        explore(programs) for programs in itertools.combinations_with_replacement(programs_up_to(length), ranks)
    }
    assert outcomes == {True, False}


@pytest.mark.parametrize("ranks", [2, 3])
def test_lone_reads_and_threads_never_stop_a_job(ranks):
    extras = [(), ("read a",), ("thread",)]
    for common in ("step", "write", "barrier", "serve, then barrier", "read b"):
        for before in itertools.combinations_with_replacement(extras, ranks):
            for after in extras[1:] if ranks == 2 or not any(before) else extras[:1]:
                assert not explore([(*own, common, *(after if rank else ())) for rank, own in enumerate(before)])


def test_thread_that_waits_holds_up_no_rank_that_serves_before_a_collective():
    assert not explore([("barrier",), ("thread", "barrier"), ("serve, then barrier",)])


@pytest.mark.parametrize(("ranks", "length"), [(2, 4), (3, 3)])
def test_ranks_that_do_the_same_are_waited_for_even_if_they_change_shards_by_hand(ranks, length):
    for program in programs_up_to(length, ["by hand", "read a", "step", "barrier"]):
        assert not explore([program] * ranks)
