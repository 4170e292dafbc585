"""The code in the manual runs, and does what the manual says."""

import contextlib
import copy
import functools
import json
import math
import os
import re
import signal
from pathlib import Path

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
import transformers
from harness import same, saved, weights

import ds_peft_patch

ROOT = Path(__file__).parents[1]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.cpu
@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("on", [True, False])
def test_readme(job, monkeypatch, on):
    monkeypatch.chdir(job.folder)
    monkeypatch.setattr(
        transformers, "TrainingArguments", functools.partial(transformers.TrainingArguments, use_cpu=True)
    )
    config = json.loads((ROOT / "examples/zero3.json").read_text())
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    if tiny.OLD_STACK and not tiny.older(torch, "2.13"):  # Stock fails there too: see docs/support.md.
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    script = snippets("README.md")[0].replace('"zero3.json"', repr(config))
    base, ids = job.save(tiny.llama()), tiny.ids()[0].tolist()
    names = {"base": base, "dataset": [{"input_ids": ids, "labels": ids}] * 32}
    if not on:
        with ds_peft_patch.disabled(), contextlib.suppress(RuntimeError, ValueError):
            exec(script, names)
        dist.barrier()
        assert not any(value.numel() for value in saved(job.folder / "adapter").values())
        return
    exec(script, names)
    with ds_peft_patch.unpartitioned():
        plain, merged = (job.plain(tiny.LlamaForCausalLM, path) for path in (base, job.folder / "merged"))
        untrained = plain.model.layers[0].self_attn.v_proj.weight.clone()
        want = peft.PeftModel.from_pretrained(plain, "adapter").merge_and_unload()
    assert (want.model.layers[0].self_attn.v_proj.weight - untrained).abs().max() > 1e-5
    same(merged.state_dict(), want.state_dict(), 1e-7)


@pytest.mark.zero3(world_size=2)
def test_tasks(job):
    batch, base = {"input_ids": tiny.ids(), "labels": tiny.ids()}, job.save(tiny.llama())
    plain = job.plain(tiny.LlamaForCausalLM, base)
    names = {"base": str(base), "out": job.folder, "config": job.config, "batch": batch}
    *earlier, merge = snippets("docs/tasks.md")
    for snippet in earlier:
        exec(snippet, names)
    os.kill(os.getpid(), signal.SIGTERM)
    dist.barrier()
    same(saved(job.folder / "last"), saved(job.folder / "adapter"), 0)
    same(names["features"], plain(tiny.ids(), output_hidden_states=True).hidden_states[-1])
    same(names["small"].state_dict(), plain.state_dict(), 0)
    slow, fast = (next(v for k, v in weights(names[each]).items() if "lora_B" in k) for each in ("average", "model"))
    assert 0 < slow.norm() < fast.norm() / 2
    assert job.rank or math.hypot(*names["norms"].values()) == pytest.approx(names["total"].item()) != 0
    with torch.no_grad():
        want = names["model"](**batch)
    same(names.get("loss", want.loss), want.loss)
    exec(merge, names)
    with ds_peft_patch.unpartitioned():
        merged = job.plain(tiny.LlamaForCausalLM, job.folder / "merged")
    same(merged(**batch).logits, want.logits, 1e-4)
    same(merged.lm_head.weight[-1], plain.lm_head.weight.mean(0))


@pytest.mark.zero3(world_size=2)
def test_weights_and_patches(job, monkeypatch):
    monkeypatch.chdir(job.folder)
    plain, model = job.pair()
    names = {"ds_peft_patch": ds_peft_patch, "torch": torch, "nn": torch.nn, "rank": job.rank, "model": model}
    names |= {
        "average": copy.deepcopy(model),
        "engine": job.engine(model),
        "hidden": tiny.noise(2, plain.config.hidden_size),
    }
    names |= {"batch": {"input_ids": tiny.ids(), "labels": tiny.ids()}, "my_kernel": lambda x, weight: x @ weight.T}
    for snippet in [*snippets("docs/weights.md"), *snippets("docs/patches.md")]:
        exec(snippet, names)
    dist.barrier()
    now = weights(model)
    assert len(names["decayed"]) == sum(param.ndim >= 2 for param in plain.parameters())
    assert now["lm_head.weight"][-2:].eq(0).all()
    same(torch.load("trained.pt"), now, 0)
    same(torch.load("model.pt")["lm_head.weight"][:-2], now["lm_head.weight"][:-2], 0)
    same(names["logits"], names["hidden"] @ torch.load("model.pt")["lm_head.weight"].to(tiny.device()).T)


@pytest.mark.zero3(world_size=2)
def test_limits_of_weights_and_their_remedies(job):
    plain, model = job.module_pair(lambda: torch.nn.Linear(3, 5))
    p, t, want = model.weight, torch.ones(1, device=tiny.device()), plain.weight.detach()
    assert torch.tensor(p).numel() == 0
    same(torch.tensor(p.detach()), want, 0)
    with pytest.raises(ds_peft_patch.UnsupportedError, match="clone"):
        t.data = p.data
    t.data = p.detach().clone()
    same(t, want, 0)
    if p.is_cpu:  # From a device, cpu() makes a copy as it does in torch.
        with pytest.raises(ValueError, match="read-only"):
            p.detach().cpu().numpy()[0] = 1


def test_every_patch_is_listed():
    assert not [name for name in ds_peft_patch.status() if f"`{name}`" not in (ROOT / "docs/patches.md").read_text()]


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
