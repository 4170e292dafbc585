"""The thread that answers for a rank while the rank itself is elsewhere."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from ds_peft_patch.ranks.transport import Transport

_IDLE_POLL = 0.1


class Responder(threading.Thread):
    def __init__(self, transport: Transport, answer: Callable[[int], bool]) -> None:
        """`answer(round)` takes part in the round that another rank waits in, and says whether it had to."""
        super().__init__(name="ds_peft_patch responder", daemon=True)
        self._transport, self._answer = transport, answer
        self._stopping = threading.Event()

    def run(self) -> None:
        pause = _IDLE_POLL
        with contextlib.suppress(RuntimeError):  # A peer or the store is gone. The rank finds out when it needs them.
            while not self._stopping.wait(pause):
                knock, lost = self._transport.store.multi_get(["knock", "lost"])
                if lost:
                    break
                pause = 0.001 if self._answer(int(knock)) else min(pause * 1.3, _IDLE_POLL)  # Reads come in runs.
            else:
                return
        with contextlib.suppress(RuntimeError):
            self._transport.answer_roll_call()

    def stop(self) -> None:
        self._stopping.set()
        self.join(2)  # A daemon thread that is inside torch at exit can abort the process.
