import json
from pathlib import Path

import pytest
import tiny

from ds_peft_patch import cli

CONFIG = """{
  "train_batch_size": "auto",
  "bf16": {"enabled": "auto", "loss_scale": 0},
  "zero_optimization": {
    "stage": 3,
    "reduce_bucket_size": 200000000,
    "stage3_gather_16bit_weights_on_model_save": true,
    "zero_hpz_partition_size": 2,
    "offload_param": {"device": "cpu", "pin_memroy": true},
    "overlap_com": true
  }
}"""
FINDINGS = {
    "zero_optimization.overlap_com": "error",
    "zero_optimization.offload_param.pin_memroy": "error",
    "zero_optimization.zero_hpz_partition_size": "warning",
} | ({} if tiny.OLD_STACK else {"bf16.loss_scale": "error"})


@pytest.fixture
def doctor(capfd, tmp_path):
    def run(content, name="ds.json"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = cli.main(["doctor", "--json", str(tmp_path / name)])
        findings = {found["subject"]: found["level"] for found in json.loads(capfd.readouterr().out)["findings"]}
        assert status == ("error" in findings.values())
        return findings

    return run


def test_installation(capfd):
    assert cli.main(["doctor"]) == 0
    output = capfd.readouterr().out
    assert "DS_PEFT_PATCH=1: installed" in output
    assert "embedding_forward          applied" in output
    assert "OUTSIDE" not in output


@pytest.mark.parametrize(
    ("content", "file_finding"),
    [
        (CONFIG, None),
        (CONFIG.replace("\n", "\r\n"), None),
        (CONFIG.replace("200000000", "2e8"), None),
        (CONFIG.replace("200000000", '"auto"'), None),
        (CONFIG.replace('"stage": 3,', '"stage": 3, // all three\n'), "warning"),
        (CONFIG.encode("utf-8-sig"), "warning"),
        (CONFIG.encode("utf-16"), "error"),
    ],
    ids=["plain", "CRLF", "2e8", "auto", "comment", "BOM", "UTF-16"],
)
def test_files_as_people_save_them(doctor, content, file_finding):
    findings = doctor(content)
    assert findings.pop("ds.json", None) == file_finding
    assert findings == FINDINGS


@pytest.mark.parametrize("name", ["zero3.json", "zero3_offload.json"])
def test_the_examples_configs_are_sound(doctor, name):
    assert set(doctor((Path(__file__).parents[2] / "examples" / name).read_text()).values()) <= {"note"}


def test_batch_sizes_and_duplicates(doctor):
    sizes = '"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1'
    findings = doctor(f'{{{sizes}, "steps_per_print": 1, "steps_per_print": 2}}')
    assert findings == {"train_batch_size": "error", "steps_per_print": "error", "zero_optimization.stage": "note"}


def test_accelerate_config(doctor, tmp_path):
    start = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
    findings = doctor(start + "  offload_param_device: nvme\n  zero3_save_16bit_model: true\n", "accelerate.yaml")
    assert findings == {"zero_optimization.offload_param.device": "warning"}
    doctor(CONFIG)
    findings = doctor(start + f"  deepspeed_config_file: {tmp_path / 'ds.json'}\n", "accelerate.yaml")
    assert findings == FINDINGS | {"zero_stage": "error"}


@pytest.mark.parametrize("content", [None, "", "[1]", '{"a": ', "\0\1\2"])
def test_bad_input_gets_one_line(content, tmp_path, capfd):
    if content is not None:
        (tmp_path / "ds.json").write_text(content)
    assert cli.main(["doctor", str(tmp_path / "ds.json")]) == 2
    assert len(capfd.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("key", ["stage3_gather_16bit_weights_on_model_save", "gather_16bit_weights_on_model_save"])
@pytest.mark.parametrize("value", [True, "auto"])
def test_aliases(doctor, key, value):
    assert doctor(json.dumps({"zero_optimization": {"stage": 3, key: value}})) == {}


def test_deprecated_and_misplaced_keys(doctor):
    zero = {"stage": 3, "stage3_gather_fp16_weights_on_model_save": True, "gradient_clipping": 1}
    findings = doctor(json.dumps({"zero_optimization": zero, "offload_param": {"device": "cpu"}}))
    assert findings.pop("zero_optimization.stage3_gather_fp16_weights_on_model_save") in ("note", "error")
    assert findings.items() >= {"zero_optimization.gradient_clipping": "error", "offload_param": "warning"}.items()


def test_training_yaml(doctor, tmp_path):
    doctor(CONFIG)
    assert doctor(f"stage: sft\nbf16: true\ndeepspeed: {tmp_path / 'ds.json'}\n", "train.yaml") == FINDINGS
    assert doctor("stage: sft\ndeepspeed: ds.json\n", "train.yaml") == FINDINGS | {"deepspeed": "warning"}
    assert doctor("stage: sft\ndeepspeed: absent.json\n", "train.yaml") == {"deepspeed": "error"}
    assert doctor(f"deepspeed: {json.dumps(json.loads(CONFIG))}", "train.yaml") == FINDINGS


def test_parallelism_config(doctor):
    text = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3, zero3_save_16bit_model: true}\n"
    text += "parallelism_config: {parallelism_config_sp_size: 4, parallelism_config_tp_size: 1}"
    assert doctor(text, "accelerate.yaml") == {"parallelism_config.parallelism_config_sp_size": "warning"}


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", "a: &a\n  b: *a", "contains itself"),
        ("a.yaml", BOMB, "more than 2,000"),
        ("a.json", '{"a":' * 40 + "1" + "}" * 40, "32 deep"),
        ("a.json", "[" * 9000, "32 deep"),
        ("a.json", " " * 2_000_000, "1,000,000 bytes"),
    ],
    ids=["loop", "bomb", "deep", "deeper", "large"],
)
def test_limits(tmp_path, capfd, name, content, cause):
    (tmp_path / name).write_text(content)
    assert cli.main(["doctor", str(tmp_path / name)]) == 2
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize("name", ["zero3", "zero2_offload"])
def test_recipe_may_name_a_config_of_ms_swift(doctor, name):
    assert doctor(f"model: base\ndeepspeed: {name}\n", "train.yaml") == {"deepspeed": "note"}


def test_recipe_without_deepspeed_gets_no_advice_for_a_config(doctor):
    assert doctor("model_name_or_path: base\nstage: sft\nbf16: true\n", "train.yaml") == {"deepspeed": "note"}


def test_recipe_names_a_file_that_is_no_config(doctor, tmp_path):
    (tmp_path / "other.json").write_text('{"model_type": "llama"}')
    assert doctor(f"deepspeed: {tmp_path}/other.json", "train.yaml") == {"other.json": "error"}


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("config.json", '{"model_type": "llama", "hidden_size": 8}', "a model's config"),
        ("adapter_config.json", '{"peft_type": "LORA", "r": 8}', "an adapter's config"),
        ("compose.yaml", "services: {web: {image: x}}", "not recognized"),
        ("fit.yaml", "model: {lr: 1}\ntrainer: {strategy: deepspeed_stage_3}", "not recognized"),
    ],
)
def test_other_files_are_not_taken_for_a_config(tmp_path, capfd, name, text, says):
    (tmp_path / name).write_text(text)
    assert cli.main(["doctor", str(tmp_path / name)]) == 2
    assert says in capfd.readouterr().err
