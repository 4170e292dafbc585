"""Telling the user what the plugin does: a line at the start, progress, and a summary at the end, all on rank 0."""

from __future__ import annotations

import logging
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ds_peft_patch import settings
from ds_peft_patch.errors import logger
from ds_peft_patch.runtime import runtime

if TYPE_CHECKING:
    from tqdm import tqdm

PROGRESS_AFTER = 3.0  # seconds


class _UnlessConfigured(logging.Handler):
    """Python's own last resort would drop what is below a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and len(logger.handlers) == 1:
            print(self.format(record), file=sys.stderr, flush=True)


def announce(rank: int, ranks: int) -> None:
    """When a weight is partitioned."""
    if runtime.rank is not None:
        return
    runtime.rank = rank
    logger.addHandler(_UnlessConfigured())
    if (level := settings.log_level()) or not logger.level:
        logger.setLevel(level or logging.INFO)
    if not rank:
        logger.info("ds_peft_patch: on, with ZeRO-3 on %d rank%s.", ranks, "s" * (ranks > 1))


def count(what: str) -> None:
    """`what` follows a number in the summary."""
    runtime.done[what] += 1


def summarize() -> None:
    if runtime.rank == 0 and runtime.done:
        logger.info("ds_peft_patch: %s.", "; ".join(f"{what}: {count:,}" for what, count in runtime.done.items()))
    runtime.done.clear()


def progress(what: str, unit: str, items: Collection[Any]) -> tqdm:
    """A bar that appears only if the work takes a while."""
    from tqdm import tqdm

    hidden = bool(runtime.rank) or not logger.isEnabledFor(logging.INFO)
    return tqdm(items, f"ds_peft_patch: {what}", unit=unit, delay=PROGRESS_AFTER, disable=hidden)
