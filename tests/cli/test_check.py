import json
import os
from argparse import Namespace

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from ds_peft_patch import cli
from ds_peft_patch.cli import weight_files

LAYER = "base_model.model.model.layers.1.self_attn.q_proj"
A, B, NORM = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight", "model.norm.weight"


@pytest.fixture
def check(capfd, monkeypatch):
    monkeypatch.setattr(weight_files, "_PIECE", 500)

    def run(*arguments):
        capfd.readouterr()
        status = cli.main(["check", "--json", *map(str, arguments)])
        findings = json.loads(capfd.readouterr().out)["findings"]
        errors = {found["subject"]: found["problem"] for found in findings if found["level"] == "error"}
        assert status == bool(errors)
        return errors, [found for found in findings if found["level"] != "error"]

    return run


@pytest.fixture
def base(tmp_path):
    tiny.llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapter(base):
    tiny.lora(tiny.LlamaForCausalLM.from_pretrained(str(base))).save_pretrained(base.parent / "adapter")
    return base.parent / "adapter"


def edit(folder, changes):
    (file,) = folder.glob("*.safetensors")
    state = {name: value.clone() for name, value in (load_file(file) | changes).items() if value is not None}
    save_file(state, file, {"format": "pt"})


@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2, tiny.mixtral, tiny.qwen2_vl, tiny.t5, tiny.easyanimate])
def test_sound_model(check, tmp_path, build):
    build().save_pretrained(tmp_path, max_shard_size="30KB")
    assert check(tmp_path) == ({}, [])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({}, ""),
        ({A: torch.ones(0)}, "empty"),
        ({A: None}, "missing"),
        ({A: None, B: None}, "missing"),
        ({A: torch.ones(48)}, "flat shard"),
        ({A: torch.ones(2, 32)}, "does not fit"),
        ({A: torch.ones(3, 31)}, "expected (3, 32)"),
        ({A: torch.full((3, 32), torch.inf)}, "96 of 96 values"),
    ],
)
def test_adapter(check, adapter, changes, problem):
    edit(adapter, changes)
    errors, others = check(adapter)
    assert errors.keys() == changes.keys()
    assert all(problem in text for text in errors.values())
    assert not others


@pytest.mark.parametrize("value", [None, torch.ones(0), torch.ones(31), torch.full((32,), torch.nan).bfloat16()])
def test_model(check, base, value):
    edit(base, {NORM: value})
    assert list(check(base)[0]) == [NORM]


@pytest.mark.parametrize("config", [peft.LoraConfig, peft.IA3Config, peft.LoHaConfig, peft.LoKrConfig])
def test_adapter_that_was_never_trained(check, tmp_path, config):
    peft.get_peft_model(tiny.llama(), config(target_modules=["q_proj", "down_proj"])).save_pretrained(tmp_path)
    (problem,) = check(tmp_path)[0].values()
    assert "never trained" in problem


def test_merged_model_that_equals_its_base(check, base, adapter, tmp_path):
    model = tiny.LlamaForCausalLM.from_pretrained(base)
    model.bfloat16().save_pretrained(tmp_path / "same")
    assert "nothing was merged" in check(tmp_path / "same", "--base", base)[0]["--base"]
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    assert check(tmp_path / "merged", "--base", base) == ({}, [])


def test_cut_off_and_missing_shards(check, tmp_path):
    tiny.llama().save_pretrained(tmp_path, max_shard_size="30KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    os.truncate(first, first.stat().st_size - 1)
    second.unlink()
    errors = check(tmp_path)[0]
    assert errors.keys() == {first.name, second.name}
    assert "cut off" in errors[first.name]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_are_read_but_their_code_is_not_run(check, adapter):
    file = adapter / "adapter_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    assert check(adapter) == ({}, [])
    torch.save({A: Payload(adapter / "ran")}, file.with_suffix(".bin"))
    assert list(check(adapter)[0]) == ["adapter_model.bin"]
    assert not (adapter / "ran").exists()


@pytest.mark.parametrize("arguments", [["nowhere"], ["."], ["base/config.json"], ["base", "--base", "no/such/model"]])
def test_bad_input_gets_one_line(base, arguments, capfd, monkeypatch):
    monkeypatch.chdir(base.parent)
    capfd.readouterr()
    assert cli.main(["check", *arguments]) == 2
    assert len(capfd.readouterr().err.splitlines()) == 1


TASKS = {"CAUSAL_LM": tiny.llama, "SEQ_2_SEQ_LM": tiny.t5, "SEQ_CLS": tiny.classifier, "FEATURE_EXTRACTION": tiny.bert}


@pytest.mark.parametrize("task", TASKS)
def test_adapter_of_any_task_that_lacks_a_layer(check, tmp_path, task):
    (model := TASKS[task]()).save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(task_type=task, init_lora_weights=False)).save_pretrained(tmp_path)
    assert check(tmp_path, "--base", tmp_path / "base") == ({}, [])
    edit(tmp_path, lost := {name: None for name in load_file(next(tmp_path.glob("*.safetensors"))) if ".1." in name})
    assert check(tmp_path, "--base", tmp_path / "base")[0].keys() == lost.keys()


def test_prompt_of_another_width(check, base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    peft.get_peft_model(tiny.llama(), config).save_pretrained(tmp_path)
    assert check(tmp_path, "--base", base) == ({}, [])
    edit(tmp_path, {"prompt_embeddings": torch.ones(3, 31)})
    assert "expected (3, 32)" in check(tmp_path, "--base", base)[0]["prompt_embeddings"]


def test_no_verdict_without_the_comparison_that_was_asked_for(adapter, base, capfd):
    (base / "config.json").write_text('{"architectures": ["RemoteModel"]}')
    assert cli.main(["check", str(adapter), "--base", str(base)]) == 2
    output = capfd.readouterr()
    assert "no verdict" in output.err
    assert "sound" not in output.out


@pytest.mark.parametrize(
    "names",
    [
        "transformer.transformer_blocks.0.attn1.to_q.lora_{}.weight A B",
        "transformer.transformer_blocks.0.attn1.to_q.lora.{}.weight down up",
        "lora_unet_transformer_blocks_0_attn1_to_q.lora_{}.weight down up",
    ],
)
def test_lora_files_of_diffusers_and_kohya(check, tmp_path, names):
    pattern, *sides = names.split()
    down, up = map(pattern.format, sides)
    tiny.easyanimate().save_pretrained(tmp_path / "base")
    save_file({down: torch.ones(2, 32), up: torch.ones(32, 2)}, tmp_path / "style.safetensors")
    assert check(tmp_path, "--base", tmp_path / "base") == ({}, [])
    edit(tmp_path, {down: torch.ones(2, 31)})
    assert "(32, 31)" in check(tmp_path, "--base", tmp_path / "base")[0][down]
    edit(tmp_path, {up: torch.zeros(32, 2)})
    assert "never trained" in check(tmp_path)[0][up]
    edit(tmp_path, {up: None})
    assert check(tmp_path)[0] == {up: "missing"}


@pytest.mark.parametrize("zipped", [True, False])
def test_training_checkpoint(check, tmp_path, zipped):
    others = {
        "optimizer": {"state": {0: {"m": torch.ones(0)}}},
        "best": torch.tensor(torch.inf),
        "args": Namespace(a=1),
    }
    for index, (weight, errors) in enumerate([(torch.ones(2, 2), []), (torch.ones(0), ["weight"])]):
        path = tmp_path / f"{index}.ckpt"
        torch.save({"state_dict": {"weight": weight}, **others}, path, _use_new_zipfile_serialization=zipped)
        assert list(check(path)[0]) == errors


def test_causes_are_named(check, adapter, capfd):
    (adapter / "adapter_model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in check(adapter)[0]["adapter_model.safetensors"]
    for number in (9, 10):
        (adapter.parent / f"checkpoint-{number}").mkdir()
    for path, cause in ((adapter.parent, "checkpoint-10, checkpoint-9"), ("someone/some-lora", "name on the hub")):
        assert cli.main(["check", str(path)]) == 2
        assert cause in capfd.readouterr().err


RENAMINGS = {
    "as saved": lambda name: name,
    "under DDP": lambda name: f"module.{name}",
    "compiled": lambda name: name.replace("model.model.", "model._orig_mod.model."),
    "no prefix": lambda name: name.removeprefix("base_model.model."),
    "wrapped twice": lambda name: f"base_model.model.{name}",
    "named default": lambda name: name.replace(".weight", ".default.weight"),
    "named otherwise": lambda name: name.replace(".weight", ".style.weight"),
    "not targeted": lambda name: name.replace("v_proj", "k_proj"),
}
CONFIGS = {"empty": "{}", "unknown tuner": '{"peft_type": "NEXT"}', "no tuner": '{"r": 3, "peft_type": null}'}


@pytest.mark.versions
@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize("case", [*RENAMINGS, *CONFIGS])
def test_adapter_is_sound_exactly_if_peft_loads_all_of_it(check, base, adapter, case, has_base):
    want = load_file(file := adapter / "adapter_model.safetensors")
    want = {name: value.clone() for name, value in want.items()}
    save_file({RENAMINGS.get(case, str)(name): value for name, value in want.items()}, file)
    if case in CONFIGS:
        (adapter / "adapter_config.json").write_text(CONFIGS[case])
    try:
        loaded = peft.PeftModel.from_pretrained(tiny.LlamaForCausalLM.from_pretrained(base), adapter)
        got = peft.get_peft_model_state_dict(loaded)
        loads = all(torch.equal(got[name], value) for name, value in want.items())
    except (KeyError, TypeError, ValueError):
        loads = False
    if not has_base:
        base.rename(base.with_name("elsewhere"))
    assert (not check(adapter)[0]) == loads
    assert loads == (case == "as saved") or case == "named default"


def test_many_findings_are_summed_up(adapter, capfd):
    edit(adapter, dict.fromkeys(load_file(adapter / "adapter_model.safetensors"), torch.empty(0)))
    assert cli.main(["check", str(adapter)]) == 1
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 5
    assert lines[3].startswith("error: 9 more: the same")


def test_meta_and_sparse_tensors(check, tmp_path):
    torch.save({"weight": torch.ones(2, 2, device="meta")}, tmp_path / "meta.pt")
    assert "meta device" in check(tmp_path / "meta.pt")[0]["meta.pt"]
    dense = torch.eye(40).index_put((torch.tensor(33), torch.tensor(2)), torch.tensor(torch.nan))
    torch.save(
        {"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "sound": torch.eye(3).to_sparse()}, tmp_path / "s.pt"
    )
    assert check(tmp_path / "s.pt")[0] == dict.fromkeys(["coo", "csr"], "1 of 1600 values are NaN or infinite")


def test_deeply_nested_config(adapter, capfd):
    (adapter / "adapter_config.json").write_text('{"a":' * 100000 + "1" + "}" * 100000)
    assert cli.main(["check", str(adapter)]) == 2
    assert "nested too deeply" in capfd.readouterr().err
