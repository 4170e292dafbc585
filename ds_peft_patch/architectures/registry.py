"""The table of architectures. Classes are matched by name, so that registering one imports nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ds_peft_patch.errors import warn_once
from ds_peft_patch.patching import Patch, patcher
from ds_peft_patch.wrapping import Wrapper

if TYPE_CHECKING:
    from torch import nn

ENTRY_POINTS = "ds_peft_patch.architectures"
_HINTS = ("_no_split_modules", "_repeated_blocks")


class Architecture(NamedTuple):
    models: frozenset[str]
    blocks: frozenset[str]
    uniform: bool


_architectures: dict[str, Architecture] = {}


def register_architecture(
    name: str,
    *,
    models: Iterable[str | type] = (),
    blocks: Iterable[str | type] = (),
    uniform: bool = False,
    patches: Mapping[str, Wrapper] | None = None,
) -> None:
    """Add an entry, or replace the classes and `uniform` of the entry called `name`.

    models: the model's classes, or their names.
    blocks: the classes whose weights are gathered as a unit.
    uniform: whether every batch runs the same modules in the same order, so lockstep is not missed where it is off.
    patches: {"package.module:Class.method": wrapper}, each called as `wrapper(original, *args, **kwargs)`.
    """
    if malformed := [target for target in patches or {} if target.count(":") != 1]:
        raise ValueError(f"a patch target reads 'package.module:Class.method', not {malformed[0]!r}")
    _architectures[name] = Architecture(_names(models), _names(blocks), uniform)
    for target, wrapper in (patches or {}).items():
        (patcher.patches.get(name) or Patch(patcher, name, standalone=True)).add_wrapper(target, wrapper)


def architecture_of(cls: type) -> Architecture | None:
    """By the class's own name: a subclass may run other modules. The latest entry wins."""
    load_entry_points()
    return next((entry for entry in reversed(_architectures.values()) if cls.__name__ in entry.models), None)


def is_uniform(root: nn.Module) -> bool:
    """Whether it is registered so, under any wrappers of PEFT's."""
    while type(root).__module__.startswith("peft."):
        root = next(root.children())
    return bool((entry := architecture_of(type(root))) and entry.uniform)


def is_block(cls: type) -> bool:
    load_entry_points()
    return any(cls.__name__ in entry.blocks for entry in _architectures.values())


def declared_blocks(model: object) -> list[str]:
    """The names of the classes that a transformers or diffusers model itself calls its blocks."""
    found = [vars(model).get(hint) or getattr(type(model), hint, None) for hint in _HINTS]
    return [name for names in found if isinstance(names, list | tuple | set | frozenset) for name in names]


@functools.cache
def load_entry_points() -> None:
    """Call the functions by which other packages register their architectures."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINTS):
        try:
            entry_point.load()()
        except Exception as error:
            warn_once(f"the architecture {entry_point.name!r} could not be registered: {error!r}.")


def _names(classes: Iterable[str | type]) -> frozenset[str]:
    classes = [classes] if isinstance(classes, str | type) else classes
    return frozenset(cls if isinstance(cls, str) else cls.__name__ for cls in classes)
