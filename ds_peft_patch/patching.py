"""Named patches, and the ledger that applies each whole or not at all as its libraries are imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import ModuleType
from typing import NamedTuple, TypeVar

import wrapt

from ds_peft_patch import settings, versions
from ds_peft_patch.errors import describe, warn_once
from ds_peft_patch.wrapping import Wrapper, as_wrapper, function_at, wrapped, wrapped_in_subclasses

Function = TypeVar("Function", bound=Callable[..., object])
Installer = Callable[[ModuleType], AbstractContextManager[object]]


class PatchStatus(NamedTuple):
    state: str  # "applied", "pending", "skipped" or "failed"
    reason: str


class _Change(NamedTuple):
    """What a patch does to one module."""

    module: str
    install: Installer

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]


class _Obstacle(NamedTuple):
    state: str
    cause: str
    through: str = ""  # the needed patch that it stops, if it does not stop this one directly


class Patch:
    """A name for changes that only make sense together.

    It needs supported versions of torch, DeepSpeed and `libraries`, and the patches in `needs`. It may also have
    targets in other libraries. One of those that is too old is left alone, as one that is not installed would be.
    """

    def __init__(self, ledger: Ledger, name: str, libraries: tuple[str, ...], needs: tuple[Patch, ...]) -> None:
        self.reads_alone = False  # whether it makes one rank need the others where it would not without the plugin
        self.name, self.libraries, self.needs = name, ("torch", "deepspeed", *libraries), needs
        self.changes: list[_Change] = []
        self._ledger = ledger

    def wraps(
        self, target: str, *, aliases: bool = False, optional: bool = False, subclasses: str = ""
    ) -> Callable[[Function], Function]:
        """Declare `handler(call, first, /, named)` for the target "module:Class.method". See `as_wrapper`.

        aliases: also rebind copies made by `from module import function`.
        optional: some supported versions do not have the target.
        subclasses: also wrap overrides, looking for new ones whenever this function of the same module is called.
        """
        module, _, path = target.partition(":")

        def declare(handler: Function) -> Function:
            def install(loaded: ModuleType) -> AbstractContextManager[object]:
                if optional and not _exists(loaded, path):
                    return nullcontext()
                if not subclasses and not _exists(loaded, path):
                    raise AttributeError(f"it has no {path}")  # Python words it differently during the import.
                owner, attribute = _locate(loaded, path)
                if subclasses:
                    assert isinstance(owner, type)
                    return wrapped_in_subclasses(owner, attribute, handler, _locate(loaded, subclasses))
                return wrapped(owner, attribute, as_wrapper(handler, function_at(owner, attribute)), aliases=aliases)

            self.installs(module)(install)
            return handler

        return declare

    def add_wrapper(self, target: str, wrapper: Wrapper) -> None:
        """As `wraps`, for a `wrapper(original, *args, **kwargs)`."""
        module, _, path = target.partition(":")
        self.installs(module)(lambda loaded: wrapped(*_locate(loaded, path), wrapper))

    def installs(self, module: str) -> Callable[[Installer], Installer]:
        """Declare a function that takes the imported `module` and returns a context in which it is changed."""

        def declare(install: Installer) -> Installer:
            self.changes.append(_Change(module, install))
            self._ledger.update()
            return install

        return declare


class Ledger:
    def __init__(self) -> None:
        self.active = False
        self._patches: dict[str, Patch] = {}
        self._skipped: set[str] = set()
        self._failures: dict[Patch, str] = {}
        self._too_old: dict[str, str] = {}  # by library; looking a version up takes milliseconds
        self._in_force: dict[_Change, ExitStack] = {}  # each with what undoes it
        self._unconnected = ""  # why there is no side channel
        self._finished: dict[str, bool] = {}  # by module that a patch targets: whether its import has ended
        self._updating = False

    def declare(
        self, name: str, *, libraries: tuple[str, ...] = (), needs: tuple[Patch, ...] = (), reads_alone: bool = False
    ) -> Patch:
        """The patch called `name`, made if it is new."""
        patch = self._patches.setdefault(name, Patch(self, name, libraries, needs))
        patch.reads_alone |= reads_alone
        return patch

    def lose_side_channel(self, cause: str) -> None:
        """Take off only the patches that would now hang. This runs inside zero.Init, which would erase new wrappers."""
        self._unconnected = cause
        stopped = {change for patch in self._patches.values() if self._obstacle(patch) for change in patch.changes}
        for change in [change for change in reversed(self._in_force) if change in stopped]:
            self._in_force.pop(change).close()
        self._warn()

    def apply_all(self) -> None:
        if not self.active:
            self.active, self._skipped = True, settings.skipped()
            self.update()

    def undo_all(self) -> None:
        self.active = False
        self._take_off()
        self._failures.clear()
        self._too_old.clear()

    def update(self) -> None:
        """Apply whatever has become possible. Never raises, as it runs inside the user's imports."""
        if not self.active or self._updating:
            return
        self._updating = True
        try:
            while self._apply_next():
                pass
            self._warn()
        finally:
            self._updating = False

    def names(self) -> list[str]:
        return list(self._patches)

    def status(self) -> dict[str, PatchStatus]:
        return {name: self._status(patch) for name, patch in self._patches.items()}

    def _status(self, patch: Patch) -> PatchStatus:
        if not self.active:
            return PatchStatus("skipped", "DS_PEFT_PATCH=0" if settings.activation() is False else "disabled")
        if patch.name in self._skipped:
            return PatchStatus("skipped", "named in DS_PEFT_PATCH_SKIP")
        if obstacle := self._obstacle(patch):
            through = f"needs {obstacle.through}, but " if obstacle.through else ""
            return PatchStatus(obstacle.state, through + obstacle.cause)
        if not patch.changes and patch.needs:
            return self._status(patch.needs[0])._replace(reason=f"{patch.needs[0].name} does its work")
        done = dict.fromkeys(change.module for change in patch.changes if change in self._in_force)
        rest = [change for change in patch.changes if change not in self._in_force]
        waiting = dict.fromkeys(change.module for change in rest if not self._unsupported(change.library))
        notes = [f"to {', '.join(done)}"] if done else []
        notes += [f"waits for the import of {', '.join(waiting)}"] if waiting else []
        notes += filter(None, dict.fromkeys(self._unsupported(change.library) for change in rest))
        return PatchStatus("applied" if done else "pending" if waiting else "skipped", "; ".join(notes))

    def _obstacle(self, patch: Patch) -> _Obstacle | None:
        if patch.name in self._skipped:
            return _Obstacle("skipped", f"{patch.name} is named in DS_PEFT_PATCH_SKIP")
        if patch in self._failures:
            return _Obstacle("failed", self._failures[patch])
        if patch.reads_alone and self._unconnected:
            return _Obstacle("failed", self._unconnected)
        if cause := next(filter(None, map(self._unsupported, patch.libraries)), ""):
            return _Obstacle("skipped", cause)
        for needed in patch.needs:
            if obstacle := self._obstacle(needed):
                return obstacle._replace(through=needed.name)
        return None

    def _unsupported(self, library: str) -> str:
        if library not in self._too_old:
            self._too_old[library] = versions.too_old(library)
        return self._too_old[library]

    def _apply_next(self) -> bool:
        """Make one pass over the patches. True if another is needed, since installing may import or declare more."""
        progress = False
        for patch in list(self._patches.values()):
            for change in patch.changes:
                module = self._imported(change.module)
                if change in self._in_force or not module or self._cause(patch, change):
                    continue
                try:
                    (undo := ExitStack()).enter_context(change.install(module))
                except Exception as error:
                    self._failures[patch] = f"{change.module} has changed ({describe(error)})"
                    self._take_off()  # Other patches may lie over this one's wrappers, so start afresh without it.
                    return True
                self._in_force[change] = undo
                progress = True
        return progress

    def _imported(self, name: str) -> ModuleType | None:
        """The module, once it has run to its end."""
        if name not in self._finished:  # A post-import hook cannot be withdrawn, so there is one and it checks again.
            self._finished[name] = False
            wrapt.register_post_import_hook(functools.partial(self._on_import, name), name)
        return sys.modules.get(name) if self._finished[name] else None

    def _on_import(self, name: str, _: ModuleType) -> None:
        self._finished[name] = True
        library = name.partition(".")[0]
        if library in self._too_old and self._too_old[library] != versions.too_old(library):
            del self._too_old[library]  # What got imported is another copy than the installed one.
            self._take_off()
        self.update()

    def _take_off(self) -> None:
        with ExitStack() as stack:
            for undo in self._in_force.values():
                stack.push(undo)
            self._in_force.clear()

    def _warn(self) -> None:
        """One warning for each cause, once it concerns a library that the program has imported."""
        wanted = [(p, change) for p in self._patches.values() if p.name not in self._skipped for change in p.changes]
        for cause in {self._cause(patch, change) for patch, change in wanted if self._imported(change.module)} - {""}:
            names = dict.fromkeys(
                patch.name if self._obstacle(patch) else f"{patch.name} for {change.library}"
                for patch, change in wanted
                if self._cause(patch, change) == cause
            )
            warn_once(f"{cause}, so these patches are not in force: {', '.join(names)}.")

    def _cause(self, patch: Patch, change: _Change) -> str:
        """What keeps `change` from being made, or ""."""
        return obstacle.cause if (obstacle := self._obstacle(patch)) else self._unsupported(change.library)


def _locate(module: ModuleType, path: str) -> tuple[object, str]:
    *owners, attribute = path.split(".")
    return functools.reduce(getattr, owners, module), attribute


def _exists(module: ModuleType, path: str) -> bool:
    try:
        return hasattr(*_locate(module, path))
    except AttributeError:
        return False


ledger = Ledger()
