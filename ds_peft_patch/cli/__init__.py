"""The `ds-peft-patch` command. Exit status: 0 all is well, 1 there are findings, 2 the input cannot be used."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from ds_peft_patch import __version__
from ds_peft_patch.cli.report import InputError, one_line
from ds_peft_patch.errors import CheckpointError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ds-peft-patch", description="Tools for PEFT under DeepSpeed ZeRO-3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    demo = add("demo", "Train, save and merge a LoRA on 2 CPU ranks, without the plugin and with it.")
    demo.add_argument(
        "--model", metavar="NAME", help="a causal language model, on the hub or local (default: a tiny Llama)"
    )

    doctor = add(
        "doctor", "Show versions, the state of each patch, and the settings in a config that will cause trouble."
    )
    doctor.add_argument(
        "config", nargs="?", type=Path, metavar="CONFIG", help="a DeepSpeed, accelerate or training config"
    )

    check = add("check", "Tell whether a saved adapter or model is sound. Runs no code from the files.")
    check.add_argument("path", type=Path, metavar="PATH", help="the folder, or a weights file")
    check.add_argument("--base", help="the base model, as a folder or a hub name")

    for command in (doctor, check):
        command.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    recover = add(
        "recover",
        "Rebuild an adapter or a model from a ZeRO-3 checkpoint.",
    )
    recover.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="Trainer's output folder, or a checkpoint in it"
    )
    recover.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    recover.add_argument("--config", type=Path, help="adapter_config.json or config.json, if it is elsewhere")
    recover.add_argument("--adapter", default="default", help="the adapter's name in the model (default: default)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        return importlib.import_module(f"ds_peft_patch.cli.{command}").run(**arguments)
    except (InputError, CheckpointError, OSError) as error:
        print(f"ds-peft-patch {command}: {one_line(error)}", file=sys.stderr)
        return 2
