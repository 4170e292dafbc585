import json
import os
import time
from unittest import mock

import deepspeed
import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import await_file, same, saved, transfers, weights
from peft import get_peft_model_state_dict

import ds_peft_patch
from ds_peft_patch.ranks import channel
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.saving import staging

pytestmark = pytest.mark.versions


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("settings", [{}, {"bf16": True, "threshold": 100, "offload": True}])
def test_adapter_is_whole_and_nothing_else_moves(job, settings):
    plain, model, _ = job.configure(**settings).trained()
    job.same_weights(model, plain)
    want = get_peft_model_state_dict(plain, weights(model))
    with transfers() as moved, mock.patch("os.replace", wraps=os.replace) as writes:
        same(get_peft_model_state_dict(model), want, 0)
        same(get_peft_model_state_dict(model, model.state_dict()), want, 0)
        model.save_pretrained(job.folder / "adapter")
    same(saved(job.folder / "adapter"), want, 0)
    assert writes.called == (job.rank == 0)
    assert moved
    assert set(moved) <= {param.ds_id for param in model.parameters() if param.requires_grad}


@pytest.mark.zero3(world_size=2)
def test_classification_head(job):
    def loss(model, step, rank):
        return model(input_ids=tiny.ids(step, rank), labels=torch.tensor([rank], device=tiny.device())).loss

    plain, model = (tiny.lora(model, task_type="SEQ_CLS") for model in job.pair(tiny.classifier))
    job.train_plain(plain, loss)
    job.train(job.engine(model), loss)
    same(state := get_peft_model_state_dict(model), get_peft_model_state_dict(plain))
    assert {type(value) for value in state.values()} == {torch.Tensor}
    job.same_weights(model.merge_and_unload(), plain.merge_and_unload())


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("how", ["state_dict given", "still gathered"])
def test_saves_that_work_without_the_plugin_do_not_communicate(job, how):
    plain, model, _ = job.configure(threshold=500 if how == "still gathered" else 0).trained()
    options = {"state_dict": weights(model)} if how == "state_dict given" else {}
    if job.rank == 0:
        with mock.patch.object(Transport, "exchange", side_effect=AssertionError):
            model.save_pretrained(job.folder / "adapter", **options)
        same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_one_rank_saves_while_the_others_train_on(job, lockstep, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", lockstep)
    plain, model, engine = job.trained()
    optimizer_step = engine.optimizer._optimizer_step

    def late_step(*args):
        time.sleep(0.5 * (job.rank == 2))  # Its shards are still the last step's when rank 0 asks for them.
        optimizer_step(*args)

    engine.optimizer._optimizer_step = late_step
    for _ in range(2):
        job.train_plain(plain, steps=1)
        job.train(engine, steps=1)
        if job.rank == 0:
            model.save_pretrained(job.folder / "adapter")
            same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))
            same(ds_peft_patch.full_state_dict(model), plain.state_dict())
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("others", ["in a barrier", "idle", "destroying the group"])
def test_one_rank_saves_a_merged_model(job, others):
    channel.PATIENCE = 1 if others == "idle" else 1000
    plain, model = (each.merge_and_unload() for each in job.trained()[:2])
    if job.rank == 0:
        model.save_pretrained(job.folder / "merged", max_shard_size=20_000)
        same(saved(job.folder / "merged"), plain.state_dict())
        (job.folder / "done").touch()
    {"in a barrier": dist.barrier, "idle": int, "destroying the group": dist.destroy_process_group}[others]()
    await_file(job.folder / "done")


@pytest.mark.zero3(world_size=2)
def test_one_rank_saves_a_prompt_encoder_between_steps(job):
    def tuned(model):
        torch.manual_seed(1)
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5)
        return peft.get_peft_model(model, config)

    plain, model = map(tuned, job.pair())
    engine = job.engine(model)
    for _ in range(2):
        job.train_plain(plain, steps=3)
        job.train(engine, steps=3)
        if job.rank == 0:
            model.save_pretrained(job.folder / "adapter")
            same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_failed_save_leaves_the_earlier_one_and_fails_on_all_ranks(job):
    _, model, engine = job.trained()
    folder = job.folder / "adapter"
    model.save_pretrained(folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    job.train(engine)
    with (
        mock.patch.object(peft.LoraConfig, "save_pretrained", side_effect=OSError("disk full")),
        pytest.raises(Exception, match="disk full") as failure,
    ):
        model.save_pretrained(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert failure.type is (ds_peft_patch.PeerError if job.rank else OSError)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("build", [tiny.gpt2, tiny.mixtral, tiny.qwen2_vl, tiny.t5])
def test_whole_model_is_saved_as_transformers_saves_it(job, build):
    plain, model = job.pair(build)
    want, folder = saved(job.save(plain, "want")), job.folder / "got"
    for size, files in (("1GB", 1), ("9KB", 3), ("1GB", 1)):
        model.save_pretrained(folder, max_shard_size=size)
        same(saved(folder), want, 0)
        assert min(len(list(folder.glob("*.safetensors"))), 3) == files
        assert len(list(folder.glob("*.index.json"))) == (files > 1)
        same(weights(job.plain(type(plain), folder)), weights(plain), 0)
        dist.barrier()
    configs = [json.loads((job.folder / name / "config.json").read_text()) for name in ("want", "got")]
    assert configs[0] == configs[1]


@pytest.mark.zero3(world_size=2)
def test_ranks_that_save_to_their_own_folders_each_write(job):
    plain, model, _ = job.trained()
    model.save_pretrained(job.folder / f"rank{job.rank}")
    same(saved(job.folder / f"rank{job.rank}"), get_peft_model_state_dict(plain))


@pytest.mark.zero3(world_size=3)
def test_each_node_gets_the_save_and_one_of_its_ranks_writes(job):
    plain, model, _ = job.trained()
    (node := job.folder / f"node{min(job.rank, 1)}").mkdir(exist_ok=True)
    os.chdir(node)
    with mock.patch("os.replace", wraps=os.replace) as writes:
        model.save_pretrained("adapter")
    same(saved(node / "adapter"), get_peft_model_state_dict(plain))
    assert writes.called == (job.rank < 2)
    model.merge_and_unload().save_pretrained("merged", is_main_process=job.rank < 2)
    same(saved(node / "merged"), plain.merge_and_unload().state_dict())


@pytest.mark.skipif(tiny.OLD_STACK, reason="DeepSpeed 0.16 has no AutoTP beside ZeRO-3")
@pytest.mark.zero3(world_size=4)
def test_tensor_parallel_model_is_refused_before_anything_is_written(job):
    torch.manual_seed(0)
    model, optimizer = tiny.llama(intermediate_size=64), {"type": "Adam", "params": {"torch_adam": True}}
    job.configure(tensor_parallel={"autotp_size": 2}, optimizer=optimizer)
    deepspeed.initialize(model=model, model_parameters=model.parameters(), config=job.config)
    for save in (lambda: model.save_pretrained(job.folder / "saved"), lambda: ds_peft_patch.full_state_dict(model)):
        with pytest.raises(ds_peft_patch.UnsupportedError, match="tensor-parallel"):
            save()
    assert not (job.folder / "saved").exists()


@pytest.mark.zero3(world_size=2)
def test_pissa_converted_to_plain_lora_on_save(job):
    results = []
    for name, base in zip(("plain", "partitioned"), job.pair(), strict=True):
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"))
        model.peft_config["default"].init_lora_weights = True
        start = job.save(model, f"{name}-start")
        job.train_plain(model) if name == "plain" else job.train(engine := job.engine(model))
        folder = job.folder / (name if name == "partitioned" else f"{name}{job.rank}")
        if name == "partitioned" or job.rank == 0:
            model.save_pretrained(folder, path_initial_model_for_weight_conversion=str(start))
            results.append(saved(folder))
    job.train(engine)
    same(results[-1], results[0], 1e-4)


@pytest.mark.parametrize(
    ("name", "unsplit"),
    [
        ("model-00001-of-00002.safetensors", "model.safetensors"),
        ("model.safetensors.index.json", "model.safetensors"),
        ("model.fp16-00001-of-00002.safetensors", "model.fp16.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16.safetensors"),
        ("notes.txt", "notes.txt"),
    ],
)
def test_only_files_of_the_same_weights_are_superseded(name, unsplit):
    assert staging._unsplit_name(name) == unsplit
