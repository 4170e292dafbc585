"""After a minute of any wait, in a round or in a collective, say once who waits for whom."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager

from ds_peft_patch.errors import logger
from ds_peft_patch.ranks import threads
from ds_peft_patch.ranks.counter import CollectiveCounter
from ds_peft_patch.ranks.gossip import ROLL_CALL, Status
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.wrapping import replaced

REPORT_AFTER = 60.0


class Watchdog:
    def __init__(self, transport: Transport, counter: CollectiveCounter) -> None:
        self._transport, self._counter = transport, counter
        self.asking: str | None = None  # what this rank waits for in a round
        self._count, self._since, self._checked = -1, time.monotonic(), False
        self._roll: tuple[int, str, float] | None = None  # its number, the claim to speak, and its end
        self._said: set[str] = set()
        transport.gossip.status = self._status

    def note_progress(self) -> None:
        self._since, self._checked = time.monotonic(), False

    def waiting(self, what: str) -> AbstractContextManager[None]:
        self.note_progress()
        return replaced(self, "asking", what)

    def check(self) -> None:
        """A collective gives no sign that it waits, so ask the others whenever this rank has begun none for a while."""
        if (count := self._counter.read()) != self._count:
            self._count = count
            self.note_progress()
        gossip, now = self._transport.gossip, time.monotonic()
        if now - self._since > REPORT_AFTER and not self._checked:
            self._checked = True
            if (claim := f"speaker/{count}/{self.asking}") not in gossip.facts:  # One of the ranks at a place speaks.
                gossip.tell(claim, -gossip.rank)
                self._roll = gossip.call_roll(), claim, now + ROLL_CALL
        if roll := self._roll:
            serial, claim, deadline = roll
            if len(answers := gossip.answers(serial)) == gossip.size or now > deadline:
                self._roll = None
                if gossip.facts.get(claim) == [-gossip.rank] and gossip.rank in answers:
                    self._say(answers)

    def _status(self) -> Status:
        waits = self.asking is not None or threads.is_in_collective()
        return Status(self._counter.read(), waits, threads.doing(self.asking or ""))

    def _say(self, answers: dict[int, Status]) -> None:
        transport, mine = self._transport, answers[self._transport.rank]
        if not mine.waits and all(answer.entered >= mine.entered for answer in answers.values()):
            return
        places: dict[str, list[int]] = {}
        for rank in range(transport.size):
            places.setdefault(answers[rank].doing if rank in answers else "not answering", []).append(rank)
        waiting = places[mine.doing]
        awaited = [rank for rank in range(transport.size) if rank not in waiting]
        if behind := [rank for rank in waiting if answers[rank].entered < mine.entered]:  # in the same line of code
            waiting, awaited = [rank for rank in waiting if rank not in behind], sorted(awaited + behind)
        lines = [f"{transport.names(ranks)} {'is' if len(ranks) == 1 else 'are'} {at}" for at, ranks in places.items()]
        whom = transport.names(awaited) if awaited else "each other"
        text = "\n  ".join([f"{transport.names(waiting)} waited {REPORT_AFTER:g} s for {whom} so far.", *lines])
        if text not in self._said:
            self._said.add(text)
            logger.warning("ds_peft_patch: %s", text)
