import logging
import sys

import pytest
import tiny
import torch
import torch.distributed as dist

from ds_peft_patch import activity


def output(job, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(sys, "stderr", (log := job.folder / f"log{job.rank}").open("w", buffering=1))
    return lambda: [line for line in log.read_text().splitlines() if "ds_peft_patch" in line]


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("level", ["", "warning"])
def test_one_line_at_the_start_and_one_at_the_end(job, level, monkeypatch):
    def loss(model, step, rank):
        return model(**tiny.qwen2_vl_batch("i" * (rank == step), step, rank), use_cache=False).loss

    monkeypatch.setenv("DS_PEFT_PATCH_LOG", level)
    lines, model = (
        output(job, monkeypatch),
        tiny.lora(job.configure(zero={"stage3_max_reuse_distance": 0}).pair(tiny.qwen2_vl)[1]),
    )
    job.train(job.engine(model), loss, steps=2)
    model.save_pretrained(job.folder / "adapter")
    model.merge_adapter()
    silent = job.rank or level
    dist.destroy_process_group()
    summary = "ds_peft_patch: steps in which ranks diverged: 2; adapters saved whole: 1; merges into shards: 1."
    assert [line for line in lines() if "a rank holds" not in line] == (
        [] if silent else ["ds_peft_patch: on, with ZeRO-3 on 2 ranks.", summary]
    )
    assert not activity.Activity.current.done


@pytest.mark.zero3(world_size=2)
def test_a_lone_read_between_steps_is_no_divergence(job):
    engine = job.engine(model := job.pair(tiny.llama)[1])
    for _ in range(2):
        job.train(engine, steps=1)
        if job.rank == 0:
            assert model.lm_head.weight.norm() > 0
        dist.barrier()
    assert "steps in which ranks diverged" not in activity.Activity.current.done


@pytest.mark.zero3(world_size=2)
def test_debug_level_names_the_line_behind_a_gather(job, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOG", "DEBUG")
    lines, (_, model) = output(job, monkeypatch), job.module_pair(tiny.llama)
    model.lm_head.weight.clone()
    line = sys._getframe().f_lineno - 1
    assert lines()[-1].startswith(f"ds_peft_patch: rank {job.rank} gathers 1 weight(s), 11,392 bytes: reading")
    assert lines()[-1].endswith(f"(test_activity.py:{line})")


@pytest.mark.zero3(world_size=2)
def test_long_merges_and_saves_show_progress_on_rank_0(job, monkeypatch):
    lines, model = output(job, monkeypatch), tiny.lora(job.pair()[1])
    activity.PROGRESS_AFTER = 0
    model.merge_and_unload().save_pretrained(job.folder / "merged", max_shard_size="20KB")
    for what in ("merging the adapter of LlamaForCausalLM: 100%", "saving the model: 100%"):
        assert any(what in line for line in lines()) == (job.rank == 0)


@pytest.mark.zero3(world_size=2)
def test_start_of_training_tells_what_a_rank_holds(job, monkeypatch):
    lines, teacher, small = output(job, monkeypatch), tiny.qwen2(vocab_size=5000), torch.nn.Linear(2, 2)
    model = job.partition(tiny.llama(vocab_size=10000).to(tiny.device()))
    job.train(job.engine(model), steps=2)
    told = [line for line in lines() if "a rank holds" in line]
    assert (teacher, small) and len(told) == (0 if job.rank else 2)
    if told:
        assert told[0] == "ds_peft_patch: a rank holds 1.31MB of the 2.63MB of LlamaForCausalLM."
        assert "1.35MB of the 1.35MB of Qwen2ForCausalLM. It is not partitioned" in told[1]
        assert "deepspeed.zero.Init(module=model" in told[1]
