"""Who writes, and how a failed save leaves an earlier one alone: files are made aside and then renamed into place."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from ds_peft_patch.ranks import company
from ds_peft_patch.zero import shards, transfer

_SHARD_OR_INDEX = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)|(.+)(\.\w+)\.index(\.\w+)?\.json")


def is_file(target: str | Path) -> bool:
    """A mistake that the libraries have their own words for."""
    return os.path.isfile(target)


def save_folder(
    params: Sequence[Tensor], folder: str | Path, write: Callable[[str], None], willing: bool = True
) -> None:
    """Have one rank run `write(staging_folder)`. `params` are those it will read, as far as that is known."""
    with _one_writer(params, folder, willing) as chosen:
        if chosen:
            with _staged(Path(folder)) as staging:
                if (card := Path(folder, "README.md")).is_file():
                    shutil.copy(card, staging)  # PEFT updates the card that it finds.
                write(str(staging))


def save_file(params: Sequence[Tensor], file: str | Path, write: Callable[[str], None]) -> None:
    with _one_writer(params, file, True) as chosen:
        if chosen:
            with _staged(Path(file).parent) as staging:
                write(str(staging / Path(file).name))


@contextmanager
def _one_writer(params: Sequence[Tensor], target: str | Path, willing: bool) -> Iterator[bool]:
    """Of the ranks that save to `target` together, the lowest willing one. The others serve it until it is done."""
    if not any(map(shards.is_missing, params)):  # This works on one rank without the plugin, so it may not communicate.
        yield willing
        return
    channel = transfer.channel_of(params[0])
    with company.together(channel, f"saving to {target}", os.path.normpath(target), bool(willing)) as members:
        yield channel.rank == next((rank for rank, offers in members.items() if offers), None)


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        yield Path(name)
        made = [path.relative_to(name) for path in Path(name).rglob("*") if path.is_file()]
        for path in sorted(made, key=lambda path: (path.suffix == ".json", path)):  # An index goes after its shards.
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(name, path), folder / path)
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
