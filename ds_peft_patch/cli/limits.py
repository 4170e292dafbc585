"""Bounds on a config file, far above any real one. YAML's aliases let a few lines stand for billions, or for a loop."""

from __future__ import annotations

from collections.abc import Iterable

import yaml

BYTES, DEPTH, ENTRIES = 1_000_000, 32, 2_000


def enforce(root: object) -> None:
    """For parsed JSON, or for YAML's nodes before they are expanded."""
    pending: list[tuple[object, tuple[int, ...]]] = [(root, ())]
    for item, parents in pending:
        if id(item) in parents:
            raise ValueError("it contains itself")
        if len(parents) > DEPTH:
            raise ValueError(f"it is nested more than {DEPTH} deep")
        pending += [(child, (*parents, id(item))) for child in _children(item)]
        if len(pending) > ENTRIES:
            raise ValueError(f"it has more than {ENTRIES:,} keys and list items")


def _children(item: object) -> Iterable[object]:
    if isinstance(item, yaml.MappingNode):
        return [node for pair in item.value for node in pair[isinstance(pair[0], yaml.ScalarNode) :]]
    if isinstance(item, yaml.SequenceNode):
        return item.value
    return item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
