"""The one save algorithm: choose the writers, have the library write to a hidden folder, and move its files out."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ds_peft_patch import activity
from ds_peft_patch.ranks import signals
from ds_peft_patch.ranks.threads import is_background_thread
from ds_peft_patch.saving import staging, streaming
from ds_peft_patch.weights import Weight, gather, transfer, weights_among
from ds_peft_patch.weights.gather import StateDict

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
    reads: Sequence[Weight] = ()
    part_size: int | str | None = None
    willing: bool = True  # the caller's is_main_process
    uploads: bool = (
        False  # It uploads the folder that it writes, so it can work neither in a hidden folder nor in parts.
    )

    def run(self) -> None:
        target, weights = Path(self.target), [*self.reads, *weights_among((self.state or {}).values())]
        gather.refuse_tensor_parallel(weights, _WHAT)
        with gather.pinned(weights, _WHAT), ExitStack() as stack:
            if self.uploads or target.is_file():  # The libraries have their own words for the second.
                return self._write_at_once(os.fspath(self.target))
            hidden = stack.enter_context(staging.hidden_folder(target)) if self.willing else None
            # The hidden folder goes before the ranks part, so that none of them returns to find it.
            with _one_writer_a_disk(weights, target, hidden) as chosen, stack.pop_all():
                if hidden and chosen:
                    self._write_into(hidden, target)
                    with signals.uninterrupted():
                        staging.publish(hidden, target)
                    activity.count("adapters saved whole" if self.state is None else "models saved whole")
        return None

    def _write_into(self, folder: Path, target: Path) -> None:
        if (card := target / "README.md").is_file():
            shutil.copy(card, folder)  # PEFT updates the card that it finds.
        if self.state is None or self.part_size is None:
            self._write_at_once(str(folder))
        else:
            streaming.write_model(self.state, str(folder), self.part_size, self.write)

    def _write_at_once(self, path: str) -> None:
        self.write(
            path, None if self.state is None else gather.whole_state(self.state, _WHAT, "cpu", shows_progress=True)
        )


@contextmanager
def _one_writer_a_disk(weights: Sequence[Weight], target: Path, hidden: Path | None) -> Iterator[bool]:
    """Whether this rank writes. Of ranks that save together it does, unless it sees a lower rank's hidden folder.

    The others serve the writers until they are done.
    """
    # The first works on one rank without the plugin, and so must here. A thread cannot hold up its rank's training.
    if all(weight.is_whole for weight in weights) or is_background_thread():
        yield True
        return
    channel = transfer.channel_of(weights[0])
    with channel.join(f"saving to {target}", os.path.normpath(target), hidden.name if hidden else "") as members:
        yield not any(name and (target / name).exists() for rank, name in members.items() if rank < channel.rank)
