"""Calls that some or all ranks make together, such as a save: who has come, and waiting for the last of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ds_peft_patch.errors import PeerError
from ds_peft_patch.ranks.channel import Channel, Kind, Request, describe, raise_if_any_failed
from ds_peft_patch.ranks.protocol import LAST


def roll_call(channel: Channel, what: str, key: object, note: Any = None) -> dict[int, Any]:
    """The notes of the ranks that are making the same call, by rank. It never fails for lack of company."""
    return channel.ask(Request(Kind.READ, what, ("roll call", key), note=note, order=LAST)).notes


@contextmanager
def together(channel: Channel, what: str, key: object, note: Any = None) -> Iterator[dict[int, Any]]:
    """A roll call whose members leave the block together, serving each other's reads. If one raises, all do."""
    members = roll_call(channel, what, key, note)

    def join(failure: str | None) -> dict[int, Any]:
        if len(members) == 1:
            return {}
        return channel.ask(
            Request(Kind.JOIN, what, ("join", key, list(members)), note=failure, size=len(members))
        ).notes

    try:
        yield members
    except Exception as error:
        if not isinstance(error, PeerError):
            join(describe(error))
        raise
    raise_if_any_failed(channel, what, join(None))
