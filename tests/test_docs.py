"""The code in the manual runs, and does what the manual says."""

import os
import re
import signal
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved, weights

import ds_peft_patch

ROOT = Path(__file__).parents[1]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.zero3(world_size=2)
def test_readme_prints_what_it_says():
    script, printed = snippets("README.md")[0], []
    exec(script, {"print": printed.append})
    with ds_peft_patch.disabled(), pytest.raises(RuntimeError, match="'weight' must be 2-D"):
        exec(script, {"print": printed.append})
    assert printed == [(1000, 64), (2, 64), (0,)]
    assert all(str(shape) in (ROOT / "README.md").read_text() for shape in printed)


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
    with torch.no_grad():
        want = names["model"](**batch)
    same(names.get("loss", want.loss), want.loss)
    exec(merge, names)
    with ds_peft_patch.unpartitioned():
        merged = job.plain(tiny.LlamaForCausalLM, job.folder / "merged")
    same(merged(**batch).logits, want.logits, 1e-4)
    same(merged.lm_head.weight[-1], plain.lm_head.weight.mean(0))
