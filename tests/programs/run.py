"""Runs a program's own LoRA training on 2 ranks, and compares the adapter under ZeRO-3 with that under plain DDP.

It prints rows for the table in docs/programs.md. The ZeRO-3 run without the plugin is there for comparison only.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import inputs  # noqa: E402
import processes  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

TOLERANCE = 1e-3  # of the largest change that training has made
SECONDS = 240
ZERO3 = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto") | {
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
# SGD shows a wrongly scaled gradient, which Adam would hide.
TRAINER = """--use_cpu true --bf16 false --fp16 false --report_to none --max_steps 4 --optim sgd
    --learning_rate 0.1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --gradient_accumulation_steps 2
    --save_steps 2 --eval_strategy steps --eval_steps 2"""
RANKS = "--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
TRL = f"{RANKS} {TRAINER} --model_name_or_path decoder --use_peft --lora_dropout 0"
FACTORY = f"""llamafactory-cli train {TRAINER} --model_name_or_path decoder --template qwen --finetuning_type lora
    --do_train --dataset_dir . --val_size 4"""
SWIFT = f"""{TRAINER} --model decoder --model_type qwen2 --template qwen --tuner_type lora --lora_dropout 0
    --torch_dtype float32 --add_version false --check_model false --dataloader_num_workers 0"""
PROGRAMS = {
    "llamafactory": {
        "sft": f"{FACTORY} --stage sft --dataset sft",
        "dpo": f"{FACTORY} --stage dpo --dataset dpo",
        "dora": f"{FACTORY} --stage sft --dataset sft --use_dora",
        "rm": f"{FACTORY} --stage rm --dataset dpo",
    },
    "trl": {
        "sft": f"trl sft {TRL} --dataset_name chats",
        "dpo": f"trl dpo {TRL} --dataset_name preferences",
        "grpo": f"""trl grpo {TRL} --dataset_name preferences --reward_model_name_or_path decoder --num_generations 2
            --max_completion_length 8 --per_device_eval_batch_size 2""",
        "reward": f"trl reward {TRL} --dataset_name preferences --lora_task_type SEQ_CLS",
    },
    "swift": {
        "sft": f"swift sft {SWIFT} --dataset chats/train.jsonl --val_dataset chats/test.jsonl",
        "dpo": f"""swift rlhf {SWIFT} --rlhf_type dpo --dataset chat_preferences/train.jsonl
            --val_dataset chat_preferences/test.jsonl""",
    },
    "lightning": {"fit": f"torchrun {RANKS} fit_lightning.py"},
    "sentence_transformers": {"train": f"torchrun {RANKS} fit_sentence_transformers.py {TRAINER}"},
}
VARIABLES = {
    "PYTHONPATH": str(HERE / "on_cpu"),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    # LLaMA-Factory and ms-swift start torchrun by these.
    "FORCE_TORCHRUN": "1",
    "NPROC_PER_NODE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "{port}",
}


class RunError(Exception):
    pass


def train(command, folder, name, zero3, plugin):
    """The adapter that the run has saved last."""
    words = [str(HERE / word) if word.endswith(".py") else word for word in command.split()]
    words += ["--output_dir", name, *["--deepspeed", "zero3.json"] * zero3]
    variables = VARIABLES | {"DS_PEFT_PATCH": str(int(plugin)), "HF_HOME": str(folder), "MODELSCOPE_CACHE": str(folder)}
    try:
        output, status = processes.launch(words, variables, SECONDS, folder)
    except subprocess.TimeoutExpired as error:
        (folder / f"{name}.log").write_bytes(error.output or b"")
        raise RunError("hangs") from None
    (folder / f"{name}.log").write_text(output)
    if status:
        raise RunError("fails: " + next(iter(re.findall(r"\w+Error: .{0,70}", output)), f"exit status {status}"))
    if plugin and "on, with ZeRO-3 on 2 ranks" not in output:
        raise RunError("partitions nothing")
    files = sorted((folder / name).rglob("adapter_model.safetensors"), key=lambda file: file.stat().st_mtime)
    if not files:
        raise RunError("saves no adapter")
    return load_file(files[-1])


def verdict(want, *run):
    try:
        got = train(*run)
    except RunError as error:
        return str(error)
    if wrong := [key for key in want if key not in got or got[key].shape != want[key].shape]:
        return f"saves {len(wrong)} of {len(want)} tensors empty or not at all"
    trained = max(value.abs().max() for key, value in want.items() if "lora_B" in key)  # They start at zero.
    error = max(((got[key] - value).abs().max() / trained).nan_to_num(float("inf")) for key, value in want.items())
    return f"{'matches' if error < TOLERANCE else 'differs'} ({error:.0e})"


def compare(program, job, folder):
    command = PROGRAMS[program][job]
    folder.mkdir(parents=True)
    inputs.write(folder)
    (folder / "zero3.json").write_text(json.dumps(ZERO3))
    want = train(command, folder, "unpartitioned", zero3=False, plugin=False)
    stock, ours = (verdict(want, command, folder, name, True, name == "plugin") for name in ("stock", "plugin"))
    print(f"| {program} | {job} | {stock} | {ours} |", flush=True)
    return ours.startswith("matches")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--keep", help="a new folder in which to leave the logs and the outputs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(args.keep or temporary, args.program).resolve()
        results = [compare(args.program, job, folder / job) for job in args.jobs or PROGRAMS[args.program]]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
