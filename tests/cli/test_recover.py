import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved

import ds_peft_patch
from ds_peft_patch import cli

ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(target_modules=["q_proj"], bias="all", modules_to_save=["lm_head"]),
    "embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]),
    "DoRA": lambda: peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
    "P-tuning": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5),
}


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_is_rebuilt_from_the_shards(job, name):
    model = peft.get_peft_model(job.pair(tiny.qwen2)[1], ADAPTERS[name]())
    engine, checkpoint = job.engine(model), job.folder / "checkpoint"
    job.train(engine)
    want = peft.get_peft_model_state_dict(model)
    engine.save_checkpoint(checkpoint)
    dist.barrier()
    if job.rank:
        return
    if name == "P-tuning":
        model.peft_config["default"].save_pretrained(checkpoint)
    else:
        with ds_peft_patch.disabled():
            model.save_pretrained(checkpoint)
        assert cli.main(["check", str(checkpoint)]) == 1
    before = {path: path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    assert cli.main(["recover", str(checkpoint), str(job.folder / "out")]) == 0
    same(saved(job.folder / "out"), want, 1e-6)
    peft.PeftModel.from_pretrained(job.plain(tiny.Qwen2ForCausalLM, job.folder / "base"), job.folder / "out")
    assert {path: path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()} == before
    for out in (job.folder / "out", checkpoint / "inside"):
        assert cli.main(["recover", str(checkpoint), str(out)]) == 2


def test_bad_input_gets_a_line_and_no_traceback(tmp_path, capfd):
    step, out = tmp_path / "run/global_step1", tmp_path / "out"
    step.mkdir(parents=True)

    def complaint():
        assert cli.main(["recover", str(step.parent), str(out)]) == 2
        assert not out.exists()
        return capfd.readouterr().err.splitlines()[-1]

    assert "not a DeepSpeed checkpoint" in complaint()
    torch.save({}, step / "rank_0_optim_states.pt")
    assert "--config" in complaint()
    peft.LoraConfig().save_pretrained(step.parent)
    assert "DeepSpeed cannot read" in complaint()
