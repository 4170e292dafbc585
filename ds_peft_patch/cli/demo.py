"""`demo`: one LoRA job three times: unpartitioned, on ZeRO-3 without the plugin, and on ZeRO-3 with it."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import ds_peft_patch
import ds_peft_patch_launcher as launcher
from ds_peft_patch.cli.report import InputError, libraries_silenced, one_line

if TYPE_CHECKING:
    from torch import Tensor, nn

RANKS, STEPS, RATE = 2, 3, 0.05
TOLERANCE = 1e-4  # of the largest value, or of 1
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**7},
}


class Job:
    """Ordinary user code. Each step returns the tensors to compare."""

    def __init__(self, source: str, folder: Path, partitioned: bool) -> None:
        self.source, self.folder, self.partitioned = source, folder, partitioned
        self.model: nn.Module = None

    def steps(self) -> dict[str, Callable[[], dict[str, Tensor]]]:
        return {
            "run without an engine": self.run_frozen,
            f"train a LoRA, {STEPS} steps": self.train,
            "save the adapter": self.save_adapter,
            "merge and run": self.merge,
            "save merged, reload": self.reload,
        }

    def load(self, source: str | Path) -> nn.Module:
        import torch
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.float32)

    def batch(self, seed: int) -> Tensor:
        import torch

        return torch.randint(3, 200, (1, 16), generator=torch.Generator().manual_seed(seed))

    def logits(self, model: nn.Module) -> dict[str, Tensor]:
        import torch

        with torch.no_grad():
            return {"logits": model(input_ids=self.batch(99)).logits}

    def run_frozen(self) -> dict[str, Tensor]:
        from transformers.integrations import HfDeepSpeedConfig

        self.live_config = HfDeepSpeedConfig(CONFIG) if self.partitioned else None
        self.model = self.load(self.source)
        return self.logits(self.model)

    def train(self) -> dict[str, Tensor]:
        import deepspeed
        import peft
        import torch

        torch.manual_seed(0)
        self.model = peft.get_peft_model(
            self.model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
        ).eval()
        optimizer = torch.optim.SGD([param for param in self.model.parameters() if param.requires_grad], lr=RATE)
        if not self.partitioned:
            for step in range(STEPS):
                for ids in (self.batch(step * RANKS + rank) for rank in range(RANKS)):
                    (self.model(input_ids=ids, labels=ids).loss / RANKS).backward()
                optimizer.step()
                optimizer.zero_grad()
            return self.logits(self.model)
        engine = deepspeed.initialize(model=self.model, optimizer=optimizer, config=CONFIG)[0]
        for step in range(STEPS):
            ids = self.batch(step * RANKS + engine.global_rank)
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            engine.step()
        logits = self.logits(engine)
        engine.empty_partition_cache()
        return logits

    def save_adapter(self) -> dict[str, Tensor]:
        from safetensors.torch import load_file

        self.model.save_pretrained(self.folder / "adapter")
        self.wait_for_all()
        return load_file(self.folder / "adapter/adapter_model.safetensors")

    def merge(self) -> dict[str, Tensor]:
        self.model = self.model.merge_and_unload()
        return self.logits(self.model)

    def reload(self) -> dict[str, Tensor]:
        self.model.save_pretrained(self.folder / "merged")
        self.wait_for_all()
        self.live_config = None
        with ds_peft_patch.disabled():
            return self.logits(self.load(self.folder / "merged"))

    def wait_for_all(self) -> None:
        import torch.distributed as dist

        if self.partitioned:
            dist.barrier()


def run(model: str | None) -> int:
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"Running {model or 'a tiny Llama'} unpartitioned, for reference...", file=sys.stderr)
        with libraries_silenced():
            launcher.prepare()
            reference = _reference(model or _tiny_llama(folder / "base"), folder)
        results = {}
        for label, patched in (("without the plugin", False), ("with the plugin", True)):
            print(f"Running it on {RANKS} ZeRO-3 ranks {label}...", file=sys.stderr)
            job = Job(model or str(folder / "base"), folder / str(patched), partitioned=True)
            outcome = launcher.run_forked(functools.partial(_compare, job, reference, patched), RANKS, timeout=3600)
            results[label] = outcome.ranks[0].value or dict.fromkeys(reference, f"a rank {outcome.failures[0].status}")
    print("\nLargest difference from the unpartitioned run:")
    for step in reference:
        print(f"\n{step}", *(f"  {label + ':':20}{verdicts[step]}" for label, verdicts in results.items()), sep="\n")
    matches = all(verdict.startswith("matches") for verdict in results["with the plugin"].values())
    print(f"\nWith the plugin, {'every step matches' if matches else 'NOT every step matches'} the reference.")
    return int(not matches)


def _tiny_llama(folder: Path) -> str:
    import torch
    import transformers as tf

    torch.manual_seed(0)
    tf.logging.disable_progress_bar()
    sizes = {"hidden_size": 64, "intermediate_size": 101, "num_hidden_layers": 2, "num_attention_heads": 4}
    tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=257, initializer_range=0.1, **sizes)).save_pretrained(folder)
    return str(folder)


def _reference(source: str, folder: Path) -> dict[str, dict[str, Tensor]]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return {name: step() for name, step in Job(source, folder / "reference", partitioned=False).steps().items()}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot run {source} as a causal language model: {one_line(error)}") from None


def _compare(job: Job, reference: dict[str, dict[str, Tensor]], patched: bool) -> dict[str, str]:
    if not patched:
        ds_peft_patch.disable()
    verdicts = {}
    for name, step in job.steps().items():
        try:
            verdicts[name] = _verdict(step(), reference[name])
        except Exception as error:
            verdicts[name] = f"FAILS: {type(error).__name__}: {one_line(error)[:80]}"
    return verdicts


def _verdict(got: dict[str, Tensor], want: dict[str, Tensor]) -> str:
    if unfit := [name for name in want if name not in got or got[name].shape != want[name].shape]:
        return f"WRONG, with no error: {len(unfit)} of {len(want)} tensors are empty or missing"
    difference = max(float((got[name] - tensor).abs().max()) for name, tensor in want.items())
    scale = max(1.0, *(float(tensor.abs().max()) for tensor in want.values()))
    return (
        f"matches ({difference:.1e})"
        if difference <= TOLERANCE * scale
        else f"WRONG, with no error: off by {difference:.2g}"
    )
