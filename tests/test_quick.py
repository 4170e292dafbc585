"""The main paths in a few launches: the first part of `make test-gpu`, and what `make matrix` runs on each stack."""

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import OFFLOAD, gathered_names, same, saved, transfers, weights

import ds_peft_patch

pytestmark = pytest.mark.versions
precisions = pytest.mark.parametrize("precision", ["bf16", "fp16"])


def configure(job, precision, **zero):
    assert "failed" not in [status.state for status in ds_peft_patch.status().values()]
    budget = {"stage3_max_live_parameters": 30_000, "stage3_max_reuse_distance": 0}
    job.configure(threshold=40, zero={"overlap_comm": True, **budget, **zero}, **{precision: True})


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize(("precision", "offload"), [("bf16", False), ("fp16", False), ("bf16", True), ("fp16", True)])
def test_block_fetch_lone_saves_and_a_merge(job, precision, offload):
    configure(job, precision, **OFFLOAD if offload else {})
    with transfers() as moved:
        plain, model, engine = job.trained(modules_to_save=["lm_head"])
    assert moved
    job.same_weights(model, plain)
    for _ in range(40 * (job.rank == 0)):  # more often than torch has streams
        model.save_pretrained(job.folder / "adapter")
    if job.rank == 0:  # The other rank's device is waiting in the collective below.
        table = model.get_input_embeddings().weight
        torch.testing.assert_close(table.norm(), plain.get_input_embeddings().weight.norm())
    dist.all_reduce(tiny.noise(1))
    dist.barrier()
    same(saved(job.folder / "adapter"), peft.get_peft_model_state_dict(plain, weights(model)), 0)
    for each in (plain, model):
        each.merge_adapter()
    job.same(tiny.lm_loss(engine, 0, 0), tiny.lm_loss(plain, 0, 0))
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=3)
@precisions
def test_lockstep(job, precision):
    def loss(model, step, rank):
        return model(**tiny.qwen2_vl_batch("i" * (rank == step % 3), step, rank), use_cache=False).loss

    configure(job, precision)
    plain, model = (tiny.lora(model, ["qkv"]).train() for model in job.pair(tiny.qwen2_vl))
    job.train_plain(plain, loss, 4)
    job.train(job.engine(model), loss, 4)
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_and_a_model_without_an_engine(job, dtype):
    job.dtype, results = dtype, []
    for model in job.module_pair(tiny.llama):
        head = model.requires_grad_(False).lm_head.weight
        head.mul_(0.5)
        head[-2:] = 0.25
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        x = tiny.noise(1, 5, 32, seed=job.rank).to(dtype).requires_grad_()
        model.requires_grad_(False)(inputs_embeds=x, use_cache=False).logits.float().square().mean().backward()
        results.append([x.grad, head.max(), head[3].clone(), model.model.embed_tokens(tiny.ids())])
        results[-1] += [head.T.clone()] if job.rank else []
        results[-1] += [model.cpu().lm_head(x.detach().cpu()), model.to(tiny.device()).lm_head(x.detach())]
    job.same(*results)
    assert not gathered_names(model)
    dist.barrier()
