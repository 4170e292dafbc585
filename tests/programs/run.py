"""Runs a program's own LoRA training on 2 ranks, and compares its adapter under ZeRO-3 with the unpartitioned one.

It prints rows for the table in docs/support.md. The ZeRO-3 run without the plugin is there for comparison only.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import processes  # noqa: E402
import torch  # noqa: E402
from jobs import PROGRAMS  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

TOLERANCE = 1e-3  # of the largest change that training has made
SECONDS = 600
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+Error: .{0,70})", re.MULTILINE)
CHECKOUT = str(Path(os.environ.get("EASYANIMATE", "")).resolve())
ZERO3 = dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto") | {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
VARIABLES = {
    "PYTHONPATH": str(HERE / "on_cpu"),
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    # LLaMA-Factory and ms-swift start torchrun by these.
    "FORCE_TORCHRUN": "1",
    "NPROC_PER_NODE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "{port}",
}


class RunError(Exception):
    pass


def train(program, command, folder, name):
    """The adapter that the run has saved last. `name` is `unpartitioned`, `stock` or `plugin`."""
    plugin = name == "plugin"
    command = command.replace("{mode}", program.plain if name == "unpartitioned" else program.zero3)
    words = [word.replace("{out}", name).replace("{checkout}", CHECKOUT) for word in command.split()]
    words = [str(HERE / word) if word.endswith((".py", ".yaml")) else word for word in words]
    variables = VARIABLES | {"STAND_INS": program.stand_ins}
    variables |= {"DS_PEFT_PATCH": str(int(plugin)), "HF_HOME": str(folder), "MODELSCOPE_CACHE": str(folder)}
    try:
        output, status = processes.launch(words, variables, SECONDS, folder)
    except subprocess.TimeoutExpired as error:
        (folder / f"{name}.log").write_bytes(error.output or b"")
        raise RunError("hangs") from None
    (folder / f"{name}.log").write_text(output)
    if status:
        raise RunError("fails: " + next(iter(_ERROR.findall(output)), f"exit status {status}"))
    if plugin and "on, with ZeRO-3 on 2 ranks" not in output:
        raise RunError("partitions nothing")
    if not any((folder / name).glob(program.also)):
        raise RunError(f"writes no {program.also}")
    files = sorted((folder / name).rglob(program.adapter), key=lambda file: file.stat().st_mtime)
    if not files:
        raise RunError("saves no adapter")
    return load_file(files[-1]) if files[-1].suffix == ".safetensors" else torch.load(files[-1], weights_only=True)


def verdict(want, *run):
    try:
        got = train(*run)
    except RunError as error:
        return str(error)
    if wrong := [key for key in want if key not in got or got[key].shape != want[key].shape]:
        return f"saves {len(wrong)} of {len(want)} tensors empty or not at all"
    trained = max(value.abs().max() for key, value in want.items() if re.search("lora_(B|up)", key))  # from zero
    error = max(((got[key] - value).abs().max() / trained).nan_to_num(float("inf")) for key, value in want.items())
    return f"{'matches' if error < TOLERANCE else 'differs'} ({error:.0e})"


def compare(name, job, folder):
    program = PROGRAMS[name]
    folder.mkdir(parents=True)
    variables = os.environ | VARIABLES | {"STAND_INS": program.stand_ins, "DS_PEFT_PATCH": "0"}
    subprocess.run([sys.executable, HERE / program.inputs, CHECKOUT], cwd=folder, env=variables, check=True)
    (folder / "zero3.json").write_text(json.dumps(ZERO3))
    (folder / "zero2.json").write_text(json.dumps(ZERO3 | {"zero_optimization": {"stage": 2}}))
    try:
        want = train(program, program.jobs[program.reference or job], folder, "unpartitioned")
    except RunError as error:
        print((folder / "unpartitioned.log").read_text(errors="replace"), file=sys.stderr)
        print(f"| {name} | {job} | not run | not run, as the unpartitioned run {error} |", flush=True)
        return False
    run = program, program.jobs[job], folder
    stock, ours = verdict(want, *run, "stock"), verdict(want, *run, "plugin")
    print(f"| {name} | {job} | {stock} | {ours} |", flush=True)
    return ours.startswith("matches")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--keep", help="a new folder in which to leave the logs and the outputs")
    args = parser.parse_args()
    if args.program == "easyanimate" and not Path(CHECKOUT, "scripts/train_lora.py").is_file():
        parser.error("set EASYANIMATE to a checkout of aigc-apps/EasyAnimate")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(args.keep or temporary, args.program).resolve()
        results = [compare(args.program, job, folder / job) for job in args.jobs or PROGRAMS[args.program].jobs]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
