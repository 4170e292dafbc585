"""Named patches, and the patcher that applies them.

A patch's targets are checked as soon as their library is imported, so `status()` can tell beforehand. They are changed
only once the core has started, but for the few that are marked `at_import`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from types import ModuleType
from typing import NamedTuple, TypeVar

import wrapt

from ds_peft_patch import settings, versions
from ds_peft_patch.errors import describe, warn_once
from ds_peft_patch.wrapping import Wrapper, as_wrapper, definers, function_at, unless, wrapped, wrapped_in_subclasses

Function = TypeVar("Function", bound=Callable[..., object])
Context = AbstractContextManager[object]


class PatchStatus(NamedTuple):
    state: str  # "applied", "pending", "skipped" or "failed"
    reason: str


class Change:
    """What a patch does to one module. `prepare` raises if that has changed. Entering its result makes the change."""

    def __init__(self, target: str, prepare: Callable[[ModuleType], Context], at_import: bool) -> None:
        self.module, self.prepare, self.at_import = target.partition(":")[0], prepare, at_import
        self.library = self.module.partition(".")[0]


@dataclass(eq=False)
class Patch:
    """A name for changes that only make sense together. Within a library they are made all or not at all."""

    patcher: Patcher
    name: str
    sources: Mapping[str, str] = field(default_factory=dict)  # by upstream module, ours that declares the changes
    _: KW_ONLY
    needs: tuple[Patch, ...] = ()
    libraries: tuple[str, ...] = ()  # that it cannot do without. Any other that is too old is only left alone
    part_of: Patch | None = None  # the patch that it needs, and that fails with it
    needs_peers: bool = False  # whether it would hang without the side channel
    on_all_ranks: bool = False  # whether ranks that differ in it would hang, or mix up their collectives
    standalone: bool = False  # whether it works before the core has started
    listed: bool = True  # whether users know it by name

    def __post_init__(self) -> None:
        self.on = False  # whether it is in force now
        self.needs = (*self.needs, self.part_of) if self.part_of else self.needs
        self.changes = [Change(module, _importer(source), True) for module, source in self.sources.items()]
        self.patcher.patches[self.name] = self

    def wraps(
        self,
        target: str,
        *,
        at_import: bool = False,
        aliases: bool = False,
        optional: bool = False,
        subclasses: str = "",
    ) -> Callable[[Function], Function]:
        """Declare `handler(call, first, /, named)` for the target "module:Class.method". See `as_wrapper`.

        at_import: wrap it before the core starts. Until then, calls go straight to the original.
        aliases: also rebind copies made by `from module import function`.
        optional: some supported versions do not have the target.
        subclasses: also wrap overrides, looking for new ones whenever this function of the same module is called.
        """
        path, early = target.partition(":")[2], at_import or self.standalone

        def declare(handler: Function) -> Function:
            def prepare(module: ModuleType) -> Context:
                if optional and _find(module, path) is None:
                    return nullcontext()
                if subclasses:
                    name, _, method = path.rpartition(".")
                    if not definers(root := getattr(*_locate(module, name)), method):
                        raise AttributeError(f"no {name} has a method {method!r}")
                    return wrapped_in_subclasses(root, method, handler, _locate(module, subclasses))
                wrapper = as_wrapper(handler, function_at(*(place := _locate(module, path))))
                return wrapped(*place, unless(lambda: not self.on, wrapper) if early else wrapper, aliases=aliases)

            self._add(Change(target, prepare, early))
            return handler

        return declare

    def add_wrapper(self, target: str, wrapper: Wrapper) -> None:
        """Declare a `wrapper(original, *args, **kwargs)` that is in force from the import of its target."""
        self._add(Change(target, lambda module: wrapped(*_locate(module, target.partition(":")[2]), wrapper), True))

    def installs(
        self, module: str, uses: Sequence[str] = (), *, at_import: bool = False
    ) -> Callable[[Callable[[], Context]], Callable[[], Context]]:
        """Declare a context manager inside which `module` is changed. It `uses` these dotted names of the module."""

        def declare(install: Callable[[], Context]) -> Callable[[], Context]:
            def prepare(loaded: ModuleType) -> Context:
                for path in uses:
                    _locate(loaded, path)
                return install()

            self._add(Change(module, prepare, at_import or self.standalone))
            return install

        return declare

    def _add(self, change: Change) -> None:
        self.changes.append(change)
        self.patcher.update()


class _Obstacle(NamedTuple):
    state: str
    cause: str
    through: str = ""  # the needed patch that it stops, if it does not stop this one directly


class Patcher:
    def __init__(self) -> None:
        self.patches: dict[str, Patch] = {}
        self.enabled = False
        self.started = False  # whether the job has used ZeRO-3 since it was enabled
        self._skipped: set[str] = set()
        self._failures: dict[tuple[Patch, str], str] = {}  # with the library, or with "" if all of the patch fails
        self._too_old: dict[str, str] = {}  # by library; looking a version up takes milliseconds
        self._checked: set[Change] = set()
        self._in_force: dict[Change, ExitStack] = {}  # each with what undoes it
        self._unconnected = ""  # why there is no side channel
        self._imported: dict[str, bool] = {}  # by module that a patch targets: whether its import has ended
        self._updating = False

    def enable(self) -> None:
        if not self.enabled:
            self.enabled, self._skipped = True, settings.skipped()
            self.update()

    def start(self) -> None:
        self.started = True
        self.update()

    def disable(self) -> None:
        self.enabled = self.started = False
        for patch in self.patches.values():
            patch.on = False
        self._take_off(list(self._in_force))
        for known in (self._failures, self._too_old, self._checked):
            known.clear()

    def lose_side_channel(self, cause: str) -> None:
        self._unconnected = cause
        self.update()

    def update(self) -> None:
        """Bring the changes in line with what is now known. Never raises, as it runs inside the user's imports."""
        if not self.enabled or self._updating:
            return
        self._updating = True
        try:
            while self._make_pass():
                pass
            self._warn()
        finally:
            self._updating = False

    def is_possible(self, patch: Patch) -> bool:
        """Whether its libraries are imported, and nothing is known to stop it."""
        return self._status(patch).state == "applied"

    def status(self) -> dict[str, PatchStatus]:
        return {name: self._status(patch) for name, patch in self.patches.items() if patch.listed}

    def _make_pass(self) -> bool:
        """True if another is needed, since a change may fail, or import and declare more."""
        for patch in self.patches.values():
            patch.on = (self.started or patch.standalone) and not self._obstacle(patch)
        changes = [(patch, change) for patch in self.patches.values() for change in patch.changes]
        stopped = {change for patch, change in changes if self._obstacle(patch, change.library)}
        self._take_off([change for change in self._in_force if change in stopped])
        progress = False
        for patch, change in changes:
            module, due = self._module(change.module), self.started or change.at_import
            if not module or change in stopped or change in (self._in_force if due else self._checked):
                continue
            try:
                context = change.prepare(module)
                if due:
                    (undo := ExitStack()).enter_context(context)
                    self._in_force[change] = undo
            except Exception as error:
                whole = patch.part_of or any(patch in other.needs for other in self.patches.values())
                failed = (patch.part_of or patch, "" if whole else change.library)
                self._failures[failed] = f"{change.module} has changed ({describe(error)})"
                return True
            self._checked.add(change)
            progress = True
        return progress

    def _take_off(self, changes: list[Change]) -> None:
        with ExitStack() as stack:
            for change in changes:
                stack.push(self._in_force.pop(change))

    def _obstacle(self, patch: Patch, library: str = "") -> _Obstacle | None:
        """What stops all of a patch, or its changes to `library`."""
        if patch.name in self._skipped:
            return _Obstacle("skipped", f"{patch.name} is named in DS_PEFT_PATCH_SKIP")
        if cause := self._failures.get((patch, "")) or self._failures.get((patch, library)):
            return _Obstacle("failed", cause)
        if patch.needs_peers and self._unconnected:
            return _Obstacle("failed", self._unconnected)
        if cause := next(filter(None, map(self._unsupported, ("torch", "deepspeed", *patch.libraries, library))), ""):
            return _Obstacle("skipped", cause)
        for needed in patch.needs:
            if obstacle := self._obstacle(needed):
                return obstacle._replace(through=needed.name)
        return None

    def _unsupported(self, library: str) -> str:
        if library not in self._too_old:
            self._too_old[library] = versions.too_old(library)
        return self._too_old[library]

    def _module(self, name: str) -> ModuleType | None:
        """The module, once it has run to its end."""
        if name not in self._imported:  # A post-import hook cannot be withdrawn, so there is one and it checks again.
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                return None  # wrapt would call the hook at once, on half a module. The next update looks again.
            self._imported[name] = False
            wrapt.register_post_import_hook(functools.partial(self._on_import, name), name)
        return sys.modules.get(name) if self._imported[name] else None

    def _on_import(self, name: str, _: ModuleType) -> None:
        self._imported[name] = True
        self._too_old.pop(name.partition(".")[0], None)  # What got imported may be another copy than the installed one.
        self.update()

    def _status(self, patch: Patch) -> PatchStatus:
        if not self.enabled:
            return PatchStatus("skipped", "DS_PEFT_PATCH=0" if settings.activation() is False else "disabled")
        if patch.name in self._skipped:
            return PatchStatus("skipped", "named in DS_PEFT_PATCH_SKIP")
        if obstacle := self._obstacle(patch):
            through = f"needs {obstacle.through}, but " if obstacle.through else ""
            return PatchStatus(obstacle.state, through + obstacle.cause)
        if not patch.changes:
            return self._status(patch.needs[0])._replace(reason=f"{patch.needs[0].name} does its work")
        obstacles = {change: self._obstacle(patch, change.library) for change in patch.changes}
        possible = [change for change, obstacle in obstacles.items() if not obstacle]
        done = dict.fromkeys(change.module for change in possible if change in self._checked)
        waiting = dict.fromkeys(change.module for change in possible if change not in self._checked)
        stopped = {obstacle.cause: obstacle.state for obstacle in obstacles.values() if obstacle}
        notes = [f"to {', '.join(done)}"] if done else []
        notes += [f"waits for the import of {', '.join(waiting)}"] if waiting else []
        state = "applied" if done else "pending" if waiting else "skipped"
        return PatchStatus("failed" if "failed" in stopped.values() else state, "; ".join([*notes, *stopped]))

    def _warn(self) -> None:
        """One warning for each cause, once it concerns the program. Most concern only one that uses ZeRO-3."""
        names: dict[str, dict[str, None]] = {}
        due = set()
        for patch in [patch for patch in self.patches.values() if patch.name not in self._skipped]:
            for change in patch.changes:
                if obstacle := self._obstacle(patch, change.library):
                    whole = all(self._obstacle(patch, each.library) for each in patch.changes)
                    partly = "" if whole else f" for {change.library}"
                    names.setdefault(obstacle.cause, {})[patch.name + partly] = None
                    if self._module(change.module) and (self.started or patch.standalone):
                        due.add(obstacle.cause)
        for cause in due:
            warn_once(f"{cause}, so these patches are not in force: {', '.join(names[cause])}.")


def _importer(source: str) -> Callable[[ModuleType], Context]:
    return lambda _: nullcontext(importlib.import_module(source, __package__))


def _locate(module: ModuleType, path: str) -> tuple[object, str]:
    """The owner of a dotted name, and its last part."""
    if _find(module, path) is None:
        raise AttributeError(f"it has no {path}")
    owner, _, attribute = path.rpartition(".")
    return _find(module, owner) if owner else module, attribute


def _find(module: object, path: str) -> object:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)


patcher = Patcher()
