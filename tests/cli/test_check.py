import json
import os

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
