"""Projects the traffic of a measured run to larger models: `python -m benchmarks.projection RESULTS.json`.

Each measured byte count is scaled by the size of what that job moves, and each count by the number of layers.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import figure, markdown
from benchmarks.sizes import SIZES, Size

# Assumed, not measured: what a rank receives, and an exchange's message to one other rank.
BYTES_A_SECOND, SECONDS_A_HOP = 25e9, 50e-6


class Job(NamedTuple):
    size: Size
    ranks: int
    element_bytes: int


TARGETS = {
    "8B on 8": Job(Size(128256, 4096, 14336, 32, 1024), 8, 2),
    "70B on 64": Job(Size(128256, 8192, 28672, 80, 1024), 64, 2),
}
# job: what the plugin's bytes and the recipe's are proportional to
_MOVES = {
    ("look up 512 tokens", "GatheredParameters on the table"): ("hidden", "table"),
    ("adapter state dict", "Trainer's consolidation"): ("adapter", "total"),
    ("merge_adapter", "layer by layer"): ("adapter", "blocks"),
    ("frozen forward, 128 tokens", "a second engine"): ("total", "total"),
    ("training step, lockstep on", "plugin off"): ("total", "total"),
}


def _volume(job: Job, quantity: str) -> float:
    return getattr(job.size, quantity) * job.element_bytes * (job.ranks - 1) / job.ranks


def table(results: dict[str, Any]) -> str:
    settings = results["settings"]
    measured = Job(SIZES[settings["size"]], settings["ranks"], 4 if settings["dtype"] == "float32" else 2)
    lines = []
    for name, target in TARGETS.items():
        for row in results["rows"]:
            if not (quantities := _MOVES.get((row["job"], row["against"]))):
                continue
            ours, theirs = (
                row[way]["bytes"] * _volume(target, quantity) / _volume(measured, quantity)
                for way, quantity in zip(("plugin", "recipe"), quantities, strict=True)
            )
            exchanges = row["plugin"]["exchanges"]
            if (
                "lockstep" in row["job"]
            ):  # The worst case: nothing prefetched or reused, so one for each module's fetch.
                exchanges = 2 * (target.size.layers * 23 + 3)
            elif exchanges > 1:
                exchanges *= target.size.layers / measured.size.layers
            times = [ours / BYTES_A_SECOND, theirs / BYTES_A_SECOND, exchanges * (target.ranks - 1) * SECONDS_A_HOP]
            megabytes = f"{figure(ours / 1e6)} / {figure(theirs / 1e6)}"
            ms = [figure(seconds * 1e3) for seconds in times]
            lines.append([name, row["job"], megabytes, f"{ms[0]} / {ms[1]}", str(round(exchanges)), ms[2]])
    return markdown(["projection", "job", "MB received", "transfer, ms", "exchanges", "exchanges, ms"], lines)


if __name__ == "__main__":
    print(table(json.loads(Path(sys.argv[1]).read_text())))
