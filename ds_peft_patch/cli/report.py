"""What the commands report, and how."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_SHOWN = 3


class InputError(Exception):
    """The input cannot be used. The message is all that the user sees."""


class Finding(NamedTuple):
    level: str  # "error", "warning" or "note"
    subject: str  # a setting, a file or a tensor
    problem: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.level}: {self.subject}: {self.problem}" + (f"\n    fix: {self.fix}" if self.fix else "")


def summed_up(findings: Sequence[Finding]) -> list[Finding]:
    """Of many that differ only in their subject and their numbers, the first few."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.level, re.sub(r"\S*\d\S*", "", finding.problem)), []).append(finding)
    shown = []
    for (level, _), group in alike.items():
        rest = Finding(level, f"{len(group) - _SHOWN} more", "the same. --json lists them all")
        shown += [*group[:_SHOWN], rest] if len(group) > 2 * _SHOWN else group
    return shown


def has_errors(findings: Sequence[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def one_line(error: object) -> str:
    return " ".join(str(error).split())[:400]


@contextlib.contextmanager
def libraries_silenced() -> Iterator[None]:
    """DeepSpeed logs to standard output, from Python and from C++, where a script expects only our report."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
