import itertools

import pytest

from ds_peft_patch.ranks.protocol import Kind, Post, Verdict, Waited, Writing, decide

WAIT, AGREED, ALONE, FAIL = Verdict


def post(kind, **fields):
    return Post(kind, **{"tag": int(kind), "entered": 5, "size": int(kind == Kind.READ)} | fields)


@pytest.mark.parametrize(
    ("peer", "reader", "served"),
    [
        ({}, {}, False),
        ({}, {"waited": Waited.ENOUGH}, True),
        ({"entered": 6}, {}, True),
        ({"entered": 4}, {}, False),
        ({"entered": 6, "writing": Writing.FOREIGN}, {"waited": Waited.ENOUGH}, False),
    ],
    ids=["peer may be late", "waited enough", "peer waits for us", "peer is behind", "peer is in the last step"],
)
def test_when_a_responder_serves(peer, reader, served):
    assert (decide([post(Kind.READ, **reader), post(Kind.ABSENT, **peer)]).served == 0) == served


def test_every_absent_rank_must_be_past_the_read():
    assert decide([post(Kind.READ), post(Kind.ABSENT, entered=6), post(Kind.ABSENT)]).served is None


def test_the_read_that_is_furthest_behind_goes_first():
    assert decide([post(Kind.READ, tag=1, order=9), post(Kind.READ, tag=2, order=3), post(Kind.STEP)]).served == 1


@pytest.mark.parametrize(
    ("kinds", "verdicts"),
    [
        ((Kind.WRITE, Kind.COLLECTIVE), [FAIL, WAIT]),
        ((Kind.OFFER, Kind.WRITE), [ALONE, WAIT]),
        ((Kind.STEP, Kind.COLLECTIVE), [FAIL, FAIL]),
        ((Kind.STEP, Kind.LEAVE), [FAIL, WAIT]),
        ((Kind.STEP, Kind.ABSENT), [WAIT, WAIT]),
    ],
)
def test_who_gives_way(kinds, verdicts):
    assert decide([post(kind) for kind in kinds]).verdicts == verdicts


def test_a_round_with_every_rank_present_always_moves_someone_on():
    present = [post(kind, entered=entered, size=2) for kind in Kind if kind != Kind.ABSENT for entered in (5, 6)]
    for posts in itertools.product(present, repeat=3):
        decision = decide(posts)
        assert decision.served is not None or set(decision.verdicts) != {WAIT}, posts
