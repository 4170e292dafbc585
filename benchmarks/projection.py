"""Projects the traffic of a measured run to larger models: `python -m benchmarks.projection RESULTS.json`.

Each measured byte count is scaled by the size of what that job moves, and each count by the number of layers.
"""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import figure, markdown
from benchmarks.sizes import SIZES, Size

# Assumed, not measured: what a rank receives, and one of an exchange's log N steps.
BYTES_A_SECOND, SECONDS_A_HOP = 25e9, 50e-6


class Job(NamedTuple):
    size: Size
    ranks: int
    element_bytes: int


TARGETS = {
    "8B on 8": Job(Size(128256, 4096, 14336, 32, 1024), 8, 2),
    "70B on 64": Job(Size(128256, 8192, 28672, 80, 1024), 64, 2),
}
# job: what the plugin's bytes and the recipe's are proportional to, and whether it asks for each layer in turn
_MOVES = {
    ("look up 512 tokens", "GatheredParameters on the table"): ("hidden", "table", False),
    ("adapter state dict", "Trainer's consolidation"): ("adapter", "total", False),
    ("merge_adapter", "layer by layer"): ("adapter", "blocks", True),
    ("frozen forward, 128 tokens", "a second engine"): ("total", "total", True),
}


def _volume(job: Job, quantity: str) -> float:
    return getattr(job.size, quantity) * job.element_bytes * (job.ranks - 1) / job.ranks


def _rounds(size: Size) -> int:
    """One for each gather in forward and backward, under DeepSpeed's default budget, and a few for the gradients."""
    # A layer that exceeds half the budget is fetched as its attention, two norms and three linear layers.
    return 2 * (size.layers * (1 if size.blocks / size.layers <= 5e8 else 6) + 3) + 4


def _columns(job: Job, ours: float, theirs: float, exchanges: float) -> list[str]:
    times = [
        ours / BYTES_A_SECOND,
        theirs / BYTES_A_SECOND,
        exchanges * math.ceil(math.log2(job.ranks)) * SECONDS_A_HOP,
    ]
    ms = [figure(seconds * 1e3) for seconds in times]
    return [f"{figure(ours / 1e6)} / {figure(theirs / 1e6)}", f"{ms[0]} / {ms[1]}", str(round(exchanges)), ms[2]]


def table(results: dict[str, Any]) -> str:
    settings = results["settings"]
    measured = Job(SIZES[settings["size"]], settings["ranks"], 4 if settings["dtype"] == "float32" else 2)
    lines = []
    for name, target in TARGETS.items():
        for row in results["rows"]:
            if not (moves := _MOVES.get((row["job"], row["against"]))):
                continue
            quantities, by_layer = moves[:2], moves[2]
            ours, theirs = (
                row[way]["bytes"] * _volume(target, quantity) / _volume(measured, quantity)
                for way, quantity in zip(("plugin", "recipe"), quantities, strict=True)
            )
            exchanges = row["plugin"]["exchanges"]
            if quantities[0] == "hidden":  # A lookup brings every rank's rows.
                ours *= target.ranks / measured.ranks
            if by_layer:
                exchanges *= target.size.layers / measured.size.layers
            lines.append([name, row["job"], *_columns(target, ours, theirs, exchanges)])
        moved = 2 * _volume(target, "total")  # forward and backward
        lines.append([name, "training step", *_columns(target, moved, moved, _rounds(target.size))])
    return markdown(["projection", "job", "MB received", "transfer, ms", "exchanges", "exchanges, ms"], lines)


if __name__ == "__main__":
    print(table(json.loads(Path(sys.argv[1]).read_text())))
