"""Telling the user what the plugin does: a line at the start, progress, and a summary at the end, all on rank 0."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from ds_peft_patch import settings
from ds_peft_patch.errors import logger

if TYPE_CHECKING:
    from tqdm import tqdm

PROGRESS_AFTER = 3.0  # seconds


class _UnlessConfigured(logging.Handler):
    """Python's own last resort would drop what is below a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and len(logger.handlers) == 1:
            print(self.format(record), file=sys.stderr, flush=True)


class Activity:
    current: ClassVar[Activity]

    def __init__(self) -> None:
        self.rank: int | None = None  # once a weight has been partitioned
        self.done: Counter[str] = Counter()  # by the words that go with the number in the summary

    def announce(self, rank: int, ranks: int) -> None:
        if self.rank is not None:
            return
        self.rank = rank
        logger.addHandler(_UnlessConfigured())
        if (level := settings.log_level()) or not logger.level:
            logger.setLevel(level or logging.INFO)
        if not rank:
            logger.info("ds_peft_patch: on, with ZeRO-3 on %d rank%s.", ranks, "s" * (ranks > 1))

    def summarize(self) -> None:
        if self.rank == 0 and self.done:
            logger.info("ds_peft_patch: %s.", "; ".join(f"{what}: {count:,}" for what, count in self.done.items()))
        self.done.clear()


def count(what: str) -> None:
    Activity.current.done[what] += 1


def label(phase: str) -> AbstractContextManager[object]:
    """Names a block in torch's profiler. It costs nothing while that is off."""
    import torch

    if not torch.autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(f"ds_peft_patch::{phase}")


def progress(what: str, unit: str, items: Collection[Any]) -> tqdm:
    """A bar that appears only if the work takes a while."""
    import torch.distributed as dist
    from tqdm import tqdm

    hidden = (dist.is_initialized() and dist.get_rank() > 0) or not logger.isEnabledFor(logging.INFO)
    return tqdm(items, f"ds_peft_patch: {what}", unit=unit, delay=PROGRESS_AFTER, disable=hidden)


def size_text(size: int) -> str:
    """Of bytes."""
    from tqdm import tqdm

    return tqdm.format_sizeof(size, "B")
