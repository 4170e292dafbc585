"""Compares a tiny partitioned model of each architecture with the same model unpartitioned.

Arguments are groups or model types. With none, it runs all groups.
"""

import collections
import copy
import sys
import tempfile
import warnings
from pathlib import Path

import ds_peft_patch
import ds_peft_patch_launcher as launcher

launcher.prepare()
sys.path.insert(0, str(Path(__file__).parents[1]))

import deepspeed  # noqa: E402
import of_diffusers  # noqa: E402
import of_transformers  # noqa: E402
import peft  # noqa: E402
import torch  # noqa: E402
import transformers as tf  # noqa: E402
from harness import Job, same, saved, weights  # noqa: E402

from pytest_ds_peft_patch.plugin import default_config  # noqa: E402

GROUPS = dict.fromkeys(["text", "vision-language", "speech"], of_transformers) | {"diffusers": of_diffusers}
NOT_TINY, TOLERANCE = "cannot be built tiny", 2e-4


def loss(model, step, rank):
    torch.manual_seed(0)
    library = of_diffusers if any(hasattr(module, "sweep_input") for module in model.modules()) else of_transformers
    return library.output_of(model, 7 * step + rank).float().clamp(-9, 9).square().mean()


def adapted(model):
    """PEFT refuses some layers of state-space models, and the plugin those of nn.MultiheadAttention."""
    kinds, head = (torch.nn.Linear, tf.pytorch_utils.Conv1D), getattr(model, "get_output_embeddings", int)()
    names = [name for name, module in model.named_modules() if isinstance(module, kinds) and module is not head]
    torch.manual_seed(1)
    targets = [name for name in names if not name.endswith("out_proj")]
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()


def reference(model, folder):
    """What the unpartitioned model gives at each stage."""
    model.save_pretrained(folder / "base")
    plain = type(model).from_pretrained(folder / "base")
    want = {"loading": copy.deepcopy(plain.state_dict()), "forward": [loss(plain, 0, rank).detach() for rank in (0, 1)]}
    plain = adapted(plain)
    optimizer = torch.optim.SGD([param for param in plain.parameters() if param.requires_grad], lr=0.01)
    for step in range(2):
        (sum(loss(plain, step, rank) for rank in (0, 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    want["step"] = weights(plain)
    plain.save_pretrained(folder / "adapter")
    plain.merge_and_unload().save_pretrained(folder / "merged")
    if not all(value.isfinite().all() for value in [*want["step"].values(), *want["forward"]]):
        raise ValueError("its results are not finite")
    return want


def compare(cls, folder, want):
    job = Job(default_config(), folder)
    with deepspeed.zero.Init(config_dict_or_path=job.config) if hasattr(cls, "sweep_input") else job.zero3():
        model = cls.from_pretrained(folder / "base")
    assert all(hasattr(param, "ds_id") for param in model.parameters()), "not partitioned"
    same(ds_peft_patch.full_state_dict(model), want["loading"], 0)
    with torch.no_grad():
        same(loss(model, 0, job.rank), want["forward"][job.rank], TOLERANCE)
    job.train(job.engine(model := adapted(model), lr=0.01), loss)
    same(weights(model), want["step"], TOLERANCE)
    model.save_pretrained(folder / "our adapter")
    same(saved(folder / "our adapter"), saved(folder / "adapter"), TOLERANCE)
    model.merge_and_unload().save_pretrained(folder / "our merged")
    same(saved(folder / "our merged"), saved(folder / "merged"), TOLERANCE)


def verdict(library, kind, name):
    with tempfile.TemporaryDirectory() as folder:
        try:
            want = reference(model := library.model_of(name), Path(folder))
        except Exception as error:
            return NOT_TINY, f"{type(error).__name__}: {error}"
        outcome = launcher.run_forked(lambda: compare(type(model), Path(folder), want), 2, timeout=40)
    if outcome.ok:
        return "passes", ""
    print(kind, outcome.report(), file=sys.stderr)
    return "FAILS", f"{outcome.failures[0].error} {outcome.failures[0].message}"


def main(wanted):
    torch.set_num_threads(1)  # The ranks are forked from this process.
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = collections.defaultdict(collections.Counter)
    for group, library in GROUPS.items():
        for kind, name in library.architectures(group).items():
            if not wanted or group in wanted or kind in wanted:
                result, reason = verdict(library, kind, name)
                counts[group][result] += 1
                print(f"{group} {kind}: {result} {' '.join(reason.split())[:150]}".rstrip(), flush=True)
    for group, count in counts.items():
        print(f"{group}: {count['passes']} pass, {count['FAILS']} fail, {count[NOT_TINY]} {NOT_TINY}")
    return any(count["FAILS"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
