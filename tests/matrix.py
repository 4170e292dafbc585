"""Runs the quick tests on a spread of versions, and prints the table of docs/support.md."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIBRARIES = ["torch", "deepspeed", "peft", "transformers"]
# A stack from requirements/, and another DeepSpeed to put over it
ROWS = [
    *[("oldest", ""), ("old", ""), ("mid", "0.16.9"), ("mid", "0.17.6"), ("mid", "")],
    *[("new", "0.18.9"), ("new", "0.19.9"), ("new", "")],
]
QUICK = [
    "tests/test_quick.py",
    "tests/patches/test_upstream.py",
    "tests/step/test_caught_errors.py",
    "tests/step/test_lockstep.py::test_random_call_patterns_train_as_one_process",
    "tests/step/test_blocks.py::test_blocks_that_are_shared_skipped_or_entered_sideways",
    "tests/saving/test_saving.py::test_classification_head",
]


def run(row):
    stack, deepspeed = row
    python, overlay = ROOT / f".venv-{stack}/bin/python", ROOT / f".venv-{stack}/deepspeed-{deepspeed}"
    pins = dict(line.split("==") for line in (ROOT / f"requirements/{stack}.txt").read_text().split())
    env = dict(os.environ)
    if deepspeed:
        if not overlay.exists():
            options = ["-qq", "--no-compile", "--no-deps", "--target", overlay]
            subprocess.run([python, "-m", "pip", "install", *options, f"deepspeed=={deepspeed}"], check=True)
        pins["deepspeed"], env["PYTHONPATH"] = deepspeed, str(overlay)
    result = subprocess.run([python, "-m", "pytest", "-q", *QUICK], cwd=ROOT, env=env, capture_output=True, text=True)
    if result.returncode:
        print(row, result.stdout, result.stderr, file=sys.stderr)
    counts = [count for count in result.stdout.splitlines()[-1].partition(" in ")[0].split(", ") if "warn" not in count]
    return [*(pins[name] for name in LIBRARIES), ", ".join(counts)], result.returncode


def main():
    for stack in dict(ROWS):
        subprocess.run(["make", "-s", "venv", f"STACK={stack}"], cwd=ROOT, check=True)
    with ThreadPoolExecutor(2) as pool:
        lines, statuses = zip(*pool.map(run, ROWS), strict=True)
    for line in [[*LIBRARIES, "quick tests"], ["---"] * 5, *lines]:
        print(f"| {' | '.join(line)} |")
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
