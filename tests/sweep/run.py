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
from diffusers import ModelMixin  # noqa: E402
from harness import Job, same, saved, weights  # noqa: E402

from pytest_ds_peft_patch.plugin import default_config  # noqa: E402

GROUPS = dict.fromkeys(["text", "vision-language", "speech"], of_transformers) | {"diffusers": of_diffusers}
RESULTS = PASSES, TEXT_ONLY, FAILS, NOT_TINY = "passes", "passes on text alone", "FAILS", "cannot be built tiny"
TOLERANCE = 1e-4
FIRST_STEP = 0.01  # its largest change, so that the tolerance means the same for every model
# The first that finds any layers. A subclass of Linear may be a router, which PEFT cannot adapt.
TARGETS = [
    lambda layer: type(layer).forward in (torch.nn.Linear.forward, tf.pytorch_utils.Conv1D.forward),
    lambda layer: isinstance(layer, torch.nn.Linear),
    lambda layer: type(layer) in (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
]


def loss(model, step, rank):
    torch.manual_seed(0)
    library = of_diffusers if any(isinstance(module, ModelMixin) for module in model.modules()) else of_transformers
    return library.output_of(model, 7 * step + rank).float().clamp(-1e6, 1e6).asinh().square().mean()


def adapted(model):
    """PEFT cannot take some layers of state-space models, nor the plugin those of nn.MultiheadAttention."""
    head = getattr(model, "get_output_embeddings", int)()
    layers = {n: x for n, x in model.named_modules() if x is not head and not n.endswith(("out_proj", "_head"))}
    targets = next(filter(None, ([name for name, layer in layers.items() if suits(layer)] for suits in TARGETS)), [])
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    ).eval()


def trained(plain, want):
    """The adapted model after the two steps that the ranks take. The first call settles the learning rate."""
    loss(plain, 0, 0)  # Until a forward, the weight of torch's older weight_norm is on the meta device.
    plain = adapted(plain)
    optimizer = torch.optim.SGD(params := [param for param in plain.parameters() if param.requires_grad])
    for step in range(2):
        (sum(loss(plain, step, rank) for rank in (0, 1)) / 2).backward()
        steepest = max(param.grad.abs().max().item() for param in params if param.grad is not None)
        optimizer.param_groups[0]["lr"] = want.setdefault("lr", FIRST_STEP / steepest)
        optimizer.step()
        optimizer.zero_grad()
    return plain


def reference(model, folder):
    """What the unpartitioned model gives at each stage, and how far rounding alone moves that."""
    model.save_pretrained(folder / "base")
    plain, nudged = (type(model).from_pretrained(folder / "base") for _ in range(2))
    want = {"loading": copy.deepcopy(plain.state_dict()), "forward": [loss(plain, 0, rank).detach() for rank in (0, 1)]}
    want["step"] = weights(plain := trained(plain, want))
    plain.save_pretrained(folder / "adapter")
    plain.merge_and_unload().save_pretrained(folder / "merged")
    if not all(value.isfinite().all() for value in [*want["step"].values(), *want["forward"]]):
        raise ValueError("its results are not finite")
    for param in nudged.parameters():
        param.data *= 1 + torch.finfo().eps * torch.randn_like(param)
    other = weights(trained(nudged, want))
    want["tolerance"] = max(
        TOLERANCE, *(5 * (other[name] - value).abs().max().item() for name, value in want["step"].items())
    )
    return want


def compare(cls, folder, want):
    job = Job(default_config(), folder)
    with deepspeed.zero.Init(config_dict_or_path=job.config) if issubclass(cls, ModelMixin) else job.zero3():
        model = cls.from_pretrained(folder / "base")
    partitioned = [hasattr(param, "ds_id") for param in model.parameters()]
    assert sum(partitioned) > len(partitioned) / 2  # zero.Init misses what is added to a finished layer.
    same(ds_peft_patch.full_state_dict(model), want["loading"], 0)
    with torch.no_grad():
        same(loss(model, 0, job.rank), want["forward"][job.rank], TOLERANCE)
    job.train(job.engine(model := adapted(model), lr=want["lr"]), loss)
    same(weights(model), want["step"], want["tolerance"])
    model.save_pretrained(folder / "our adapter")
    same(saved(folder / "our adapter"), saved(folder / "adapter"), want["tolerance"])
    model.merge_and_unload().save_pretrained(folder / "our merged")
    same(saved(folder / "our merged"), saved(folder / "merged"), want["tolerance"])


def verdict(library, kind, name):
    with tempfile.TemporaryDirectory() as folder:
        try:
            want = reference(model := library.model_of(name), Path(folder))
        except Exception as error:
            return NOT_TINY, f"{type(error).__name__}: {error}"
        outcome = launcher.run_forked(lambda: compare(type(model), Path(folder), want), 2, timeout=120)
    if not outcome.ok:
        print(kind, outcome.report(), file=sys.stderr)
        return FAILS, f"{outcome.failures[0].error} {outcome.failures[0].message}"
    if want["tolerance"] > FIRST_STEP / 10:
        return NOT_TINY, "it agrees, but rounding alone moves its weights too far for that to count"
    return TEXT_ONLY if library is of_transformers and of_transformers.lacks_media(model) else PASSES, ""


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
        print(f"{group}: " + ", ".join(f"{result} {count[result]}" for result in RESULTS))
    return any(count[FAILS] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
