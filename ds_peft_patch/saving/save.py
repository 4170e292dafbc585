"""The one save algorithm: choose the rank that writes, have the library write aside, and move its files into place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ds_peft_patch.saving import staging, streaming
from ds_peft_patch.weights import gather, transfer
from ds_peft_patch.weights.gather import StateDict
from ds_peft_patch.weights.param import ShardedParam, sharded_among

_WHAT = "saving the model"


@dataclass
class Save:
    """What a library wants saved.

    `write(path, state)` is the library's own code. It gets whole tensors from `state`, at most `part_size` bytes at a
    time. With no `state` it gets None, and gathers `reads` for itself.
    """

    target: str | os.PathLike[str]
    write: Callable[[str, StateDict | None], object]
    state: StateDict | None = None
    reads: Sequence[ShardedParam] = ()
    part_size: int | str | None = None
    willing: bool = True  # the caller's is_main_process
    is_file: bool = False
    uploads: bool = False  # It uploads the folder that it writes, so it can work neither aside nor in parts.

    def run(self) -> None:
        target = Path(self.target)
        if self.uploads or (target.is_file() and not self.is_file):  # The libraries have their own words for that.
            return self._write_at_once(os.fspath(self.target))
        with _one_writer([*self.reads, *sharded_among((self.state or {}).values())], target, self.willing) as chosen:
            if chosen:
                with staging.staged(target.parent if self.is_file else target) as folder:
                    self._write_into(folder, target)
        return None

    def _write_into(self, folder: Path, target: Path) -> None:
        if (card := target / "README.md").is_file():
            shutil.copy(card, folder)  # PEFT updates the card that it finds.
        if self.state is None or self.part_size is None:
            self._write_at_once(str(folder / target.name if self.is_file else folder))
        else:
            streaming.write_model(self.state, str(folder), self.part_size, self.write)

    def _write_at_once(self, path: str) -> None:
        self.write(path, None if self.state is None else gather.whole_state(self.state, _WHAT, "cpu"))


@contextmanager
def _one_writer(weights: Sequence[ShardedParam], target: Path, willing: bool) -> Iterator[bool]:
    """Of the ranks that save to `target` together, the lowest willing one. The others serve it until it is done."""
    if all(weight.is_gathered for weight in weights):  # This works on one rank without the plugin, and so must here.
        yield willing
        return
    channel = transfer.channel_of(weights[0])
    with channel.join(f"saving to {target}", os.path.normpath(target), bool(willing)) as members:
        yield channel.rank == next((rank for rank, offers in members.items() if offers), None)
