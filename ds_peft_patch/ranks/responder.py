"""The thread that answers for a rank while the rank itself is elsewhere."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ds_peft_patch.errors import logger
from ds_peft_patch.ranks.board import Board
from ds_peft_patch.ranks.stacks import THREAD_PREFIX

_RECHECK = 0.1  # The knock may be for a round that this rank had not reached, or have come in another thread's turn.


class Responder(threading.Thread):
    def __init__(self, board: Board, answer: Callable[[], None]) -> None:
        """`answer` takes part in the round that another rank waits in, if there is one."""
        super().__init__(name=f"{THREAD_PREFIX} responder", daemon=True)
        self._board, self._answer = board, answer
        self._stopping = False

    def run(self) -> None:
        try:
            while not self._stopping and not self._board.lost:
                self._answer()
                self._board.news.wait(_RECHECK)
                self._board.news.clear()
        except RuntimeError as error:  # The rank itself finds out when it next needs the others.
            logger.warning("ds_peft_patch: this rank has stopped serving the others: %s", error)

    def stop(self) -> None:
        self._stopping = True
        self._board.news.set()
        self.join(2)  # A daemon thread that is inside torch at exit can abort the process.
