"""The core: everything that the plugin accumulates in a process, from a job's first use of ZeRO-3.

Each part has a class for its share of that state, and finds it as `Class.current`. Only `Core` makes them.
Importing this file declares all of the core's changes to torch and DeepSpeed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from ds_peft_patch import versions
from ds_peft_patch.activity import Activity
from ds_peft_patch.checkpoints import engine  # noqa: F401
from ds_peft_patch.patches import CORE
from ds_peft_patch.patching import patcher
from ds_peft_patch.ranks import collectives  # noqa: F401
from ds_peft_patch.ranks.peers import Peers
from ds_peft_patch.ranks.threads import Threads
from ds_peft_patch.step import accessors, copies, lifecycle, linear, phases  # noqa: F401
from ds_peft_patch.step.state import Models
from ds_peft_patch.weights import Weights, contexts, transfer  # noqa: F401


class Core:
    current: ClassVar[Core | None] = None

    def __init__(self) -> None:
        self.activity = Activity.current = Activity()
        self.threads = Threads.current = Threads()
        self.peers = Peers.current = Peers()
        self.weights = Weights.current = Weights()
        self.models = Models.current = Models()

    @classmethod
    def get(cls) -> Core:
        """There is one for the life of the process, as weights and connections outlast `disable()`."""
        cls.current = cls.current or cls()
        return cls.current

    def start(self) -> None:
        """Change torch and the libraries. If any change of the core's own fails, all of them are taken back."""
        versions.warn_if_untested()
        patcher.start()

    def close(self) -> None:
        """Serve the ranks that are still reading, and then undo `start`."""
        for channel in self.peers.channels.values():
            channel.pause()
        patcher.disable()


@CORE.installs("deepspeed")
@contextmanager
def _running() -> Iterator[None]:
    with Peers.current.serving(), lifecycle.following():
        transfer.retain_all()
        yield
