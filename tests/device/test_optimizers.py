"""DeepSpeed's optimizers that need a device's streams."""

import copy

import deepspeed
import pytest
import tiny
import torch.distributed as dist
from harness import same, weights

import ds_peft_patch


@pytest.mark.zero3(world_size=2, timeout=600)  # It compiles its kernels.
def test_reflow_trains_as_it_does_without_the_plugin(job):
    pytest.importorskip("deepspeed.runtime.reflow")
    zero = {"offload_optimizer": {"device": "cpu"}, "reflow": {}}
    job.configure(bf16=True, zero=zero, optimizer={"type": "AdamW", "params": {"lr": 0.01}})

    def run():
        untrained, model = job.module_pair(tiny.llama)
        config = copy.deepcopy(job.config)
        job.train(deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0])
        assert not weights(model)["lm_head.weight"].equal(untrained.lm_head.weight)
        return model

    with ds_peft_patch.disabled():
        want = weights(run())
    with pytest.warns(ds_peft_patch.PatchWarning, match="Reflow.* has a step of its own"):
        model = run()
    same(weights(model), want, 0)
    if job.rank == 0:
        same(ds_peft_patch.full_state_dict(model), want, 0)
    dist.barrier()
