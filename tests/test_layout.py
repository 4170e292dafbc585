"""The rules of docs/how-it-works.md on what may import what, and what may know what."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "ds_peft_patch"
FILES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
PARTS = [
    *["errors", "settings", "versions", "upstream", "wrapping", "patching", "patches", "activity"],
    *["architectures", "ranks"],
    *[
        "weights",
        "step",
        "saving",
        "checkpoints",
        "core",
        "integrations",
        "fixes",
        "activation",
        "api",
        "__init__",
        "cli",
        "__main__",
    ],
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
        for name in imports(ast.walk(tree)):
            package, part = [*name.split("."), "__init__"][:2]
            if package == "ds_peft_patch" and part in PARTS and PARTS.index(part) > PARTS.index(part_of(file)):
                upward.append((file, name))
    assert not upward


def test_the_pytest_plugin_is_not_imported():
    assert not [file for file, tree in FILES.items() for name in imports(ast.walk(tree)) if name.startswith("pytest")]


def test_only_weights_step_and_fixes_know_deepspeeds_attributes():
    def names(tree):
        return [str(getattr(node, "attr", getattr(node, "value", ""))) for node in ast.walk(tree)]

    knowing = {
        file for file, tree in FILES.items() if any(re.fullmatch(r"ds_(?!peft|config)\w+", n) for n in names(tree))
    }
    assert {part_of(file) for file in knowing - {"integrations/embedding.py"}} == {"weights", "step", "fixes"}


def test_no_integration_or_fix_imports_the_changes_of_another():
    declaring = {
        f"ds_peft_patch.{file.removesuffix('.py').replace('/', '.')}"
        for file, tree in FILES.items()
        if part_of(file) in ("integrations", "fixes") and re.search(r"\.(wraps|installs)\(", ast.unparse(tree))
    }
    used = {(file, name) for file, tree in FILES.items() for name in imports(ast.walk(tree))}
    assert not {(file, name) for file, name in used if {name, name.rpartition(".")[0]} & declaring}


def test_a_docstring_stands_by_itself():
    functions = [(file, node) for file, tree in FILES.items() for node in tree.body if type(node) is ast.FunctionDef]
    leaning = re.compile(r"(The same|So (may|do|does|is)|They)\b")
    assert not [(file, node.name) for file, node in functions if leaning.match(ast.get_docstring(node) or "")]


def test_nothing_asks_for_the_current_device():
    """Each thread has its own. A weight knows its rank's."""
    asking = [file for file, tree in FILES.items() if re.search(r"\.current_(device|stream\(\))", ast.unparse(tree))]
    assert not asking
