import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved

import ds_peft_patch
from ds_peft_patch import cli
from ds_peft_patch.cli import recover

pytestmark = pytest.mark.versions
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


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("build", [lambda: tiny.llama(tie_word_embeddings=True), tiny.mixtral], ids=["tied", "experts"])
def test_full_model_from_the_output_folder(job, build, monkeypatch):
    plain, model = job.pair(build)
    for each in (plain, model):
        each.model.norm.requires_grad_(False)
    engine = job.engine(model, lr=0.02)
    for step in (9, 10):
        job.train_plain(plain, steps=1, lr=0.02)
        job.train(engine, steps=1)
        engine.save_checkpoint(folder := job.folder / f"run/checkpoint-{step}")
    dist.barrier()
    if job.rank:
        return
    (job.folder / "run/checkpoint-11").mkdir()
    (folder / "config.json").write_bytes((job.folder / "base/config.json").read_bytes())
    (folder / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(recover, "_FILE_SIZE", "30KB")
    assert cli.main(["recover", str(job.folder / "run"), str(job.folder / "out")]) == 0
    job.same_weights(job.plain(type(plain), job.folder / "out"), plain)
    assert (job.folder / "out/tokenizer.json").exists()


@pytest.mark.zero3(world_size=2)
def test_lora_without_a_config_is_rebuilt_under_its_own_names(job):
    """As kohya's scripts and EasyAnimate have it, in a state that accelerate has saved."""
    layer = torch.nn.ModuleDict({"lora_down": torch.nn.Linear(5, 2, False), "lora_up": torch.nn.Linear(2, 7, False)})
    layer.register_buffer("alpha", torch.tensor(4.0))
    plain, network = job.module_pair(lambda: torch.nn.ModuleDict({"lora_unet__blocks_0_to_q": layer}))
    want = {name: value.clone() for name, value in network.state_dict().items()}
    job.engine(network).save_checkpoint(job.folder / "state", "pytorch_model")
    if job.rank == 0:
        assert cli.main(["recover", str(job.folder / "state"), str(job.folder / "out")]) == 0
        same(saved(job.folder / "out"), want, 0)
        assert want.keys() == plain.state_dict().keys()


def test_binary_latest_and_looping_links(tmp_path, capfd):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/latest").write_bytes(b"\xff\x00\x80")
    (tmp_path / "loop").symlink_to("loop")
    for arguments, says in (
        ("recover run out", "latest is cut off"),
        ("recover loop out", "loop"),
        ("check loop", "loop"),
    ):
        command, *paths = arguments.split()
        assert cli.main([command, *(str(tmp_path / path) for path in paths)]) == 2
        assert says in capfd.readouterr().err
