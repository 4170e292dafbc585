"""The rules of docs/how-it-works.md on what may import what, and what may know what."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ds_peft_patch"
FILES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
PARTS = [
    *["lazy", "errors", "settings", "versions", "wrapping", "compiling", "patching", "runtime", "activity"],
    *["architectures", "ranks", "weights"],
    *["tensors", "runner", "engine", "adapters", "saving", "libraries", "patches", "activation", "api", "__init__"],
    *["cli", "__main__"],
]


def part_of(file):
    return file.partition("/")[0].removesuffix(".py")


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upward = []
    for file, tree in FILES.items():
        nodes = tree.body if file == "runtime.py" else ast.walk(tree)  # It names the later parts' types.
        for name in imports(nodes):
            package, part = [*name.split("."), "__init__"][:2]
            if package == "ds_peft_patch" and part in PARTS and PARTS.index(part) > PARTS.index(part_of(file)):
                upward.append((file, name))
    assert not upward


def test_the_pytest_plugin_is_not_imported():
    assert not [file for file, tree in FILES.items() for name in imports(ast.walk(tree)) if name.startswith("pytest")]


def test_only_weights_and_engine_know_deepspeeds_attributes():
    def names(tree):
        return [str(getattr(node, "attr", getattr(node, "value", ""))) for node in ast.walk(tree)]

    knowing = {
        part_of(file) for file, tree in FILES.items() if any(re.fullmatch(r"ds_(?!peft)\w+", n) for n in names(tree))
    }
    assert knowing == {"weights", "engine"}


@pytest.mark.parametrize("file", [file for file in FILES if part_of(file) == "patches"])
def test_a_patch_is_a_reason_and_one_call(file):
    for function in [node for node in FILES[file].body if isinstance(node, ast.FunctionDef)]:
        assert ast.get_docstring(function), function.name
        (statement,) = function.body[1:]
        assert isinstance(statement.value, ast.Call), function.name


def test_nothing_asks_for_the_current_device():
    """Each thread has its own. A weight knows its rank's."""
    asking = [file for file, tree in FILES.items() if re.search(r"\.current_(device|stream\(\))", ast.unparse(tree))]
    assert not asking
