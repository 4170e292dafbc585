"""How a failed save leaves an earlier one alone: files are made in a hidden folder and then renamed into place."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SHARD_OR_INDEX = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)|(.+)(\.\w+)\.index(\.\w+)?\.json")


@contextmanager
def hidden_folder(folder: Path) -> Iterator[Path]:
    """The place to write what belongs in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        yield Path(name)


def publish(hidden: Path, folder: Path) -> None:
    made = [path.relative_to(hidden) for path in hidden.rglob("*") if path.is_file()]
    for path in sorted(made, key=lambda path: (path.suffix == ".json", path)):  # An index goes after its shards.
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(hidden / path, folder / path)
    # Loaders prefer a single file to an index, so an earlier save that was split differently must go.
    replaced = {_unsplit_name(path.name) for path in made if len(path.parts) == 1}
    for path in folder.iterdir():
        if _unsplit_name(path.name) in replaced and Path(path.name) not in made:
            path.unlink(missing_ok=True)


def _unsplit_name(name: str) -> str:
    """`model.safetensors` for that file, for its shards and for its index."""
    match = _SHARD_OR_INDEX.fullmatch(name)
    if not match:
        return name
    return match[1] + match[2] if match[1] else match[3] + (match[5] or "") + match[4]
