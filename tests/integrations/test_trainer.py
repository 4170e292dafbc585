import copy

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved, transfers, weights, whole

pytestmark = pytest.mark.versions


def loader(job, adapt):
    path = job.save(tiny.llama())
    return lambda: adapt(tiny.LlamaForCausalLM.from_pretrained(path))


@pytest.mark.gpu
@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("threshold", [0, "auto"])
def test_checkpoints_and_resume(job, threshold):
    load = loader(job, tiny.lora)
    plain = load().to(tiny.device())
    job.train_plain(plain, lambda model, *_: tiny.lm_loss(model, 0, 0), steps=4)
    config = job.configure(threshold).config
    for name, resume in (("run", None), ("resumed", str(job.folder / "run/checkpoint-2"))):
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        trainer = tiny.trainer(load, job.folder / name, copy.deepcopy(config), **options)
        assert trainer.args.world_size == 2
        trainer.train(resume_from_checkpoint=resume)
        dist.barrier()
        same(saved(job.folder / name / "checkpoint-4"), peft.get_peft_model_state_dict(plain))


@pytest.mark.zero3(world_size=2)
def test_resized_embeddings_are_saved_and_nothing_else_is_gathered(job):
    def adapt(model):
        model.resize_token_embeddings(95, mean_resizing=False)
        return tiny.lora(model)

    trainer = tiny.trainer(loader(job, adapt), job.folder / "out", job.config)
    trainer.train()
    trainer.deepspeed._zero3_consolidated_16bit_state_dict = None
    with transfers() as moved:
        trainer.save_model()
    state, model = saved(job.folder / "out"), trainer.model
    same(state["base_model.model.model.embed_tokens.weight"], whole(model.get_input_embeddings().weight), 0)
    assert len(set(moved)) == len(state) == 14


@pytest.mark.zero3(world_size=2)
def test_merged_model_reloads(job):
    trainer = tiny.trainer(loader(job, tiny.lora), job.folder / "out", job.config)
    trainer.train()
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model()
    same(saved(job.folder / "out"), weights(trainer.model), 0)


@pytest.mark.zero3(world_size=2)
def test_prompt_tuning_checkpoints(job):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    load = loader(job, lambda model: peft.get_peft_model(model, config))
    trainer = tiny.trainer(load, job.folder / "out", job.config, max_steps=6, save_strategy="steps", save_steps=3)
    trainer.train()
    want = whole(trainer.model.prompt_encoder["default"].embedding.weight)
    same(saved(job.folder / "out/checkpoint-6"), {"prompt_embeddings": want}, 0)


@pytest.mark.zero3(world_size=2)
def test_ranks_with_and_without_images(job):
    media = ["i", "", "v", "iv"]
    batches = [tiny.qwen2_vl_batch(kinds, index) for index, kinds in enumerate(media)]
    path, targets = job.save(tiny.qwen2_vl()), ["q_proj", "qkv"]

    def load():
        return tiny.lora(tiny.Qwen2VLForConditionalGeneration.from_pretrained(path), targets)

    plain = load().to(tiny.device())
    job.train_plain(plain, lambda model, step, rank: model(**batches[2 * step + rank]).loss)
    trainer = tiny.trainer(load, job.folder / "out", job.config, batches, remove_unused_columns=False)
    trainer.data_collator = lambda examples: examples[0]
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(batches)
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    trainer.train()
    job.same_weights(trainer.model, plain, 1e-4)


@pytest.mark.zero3(world_size=2)
def test_one_rank_saves_a_full_fine_tuning(job):
    path = job.save(tiny.llama())
    trainer = tiny.trainer(lambda: tiny.LlamaForCausalLM.from_pretrained(path), job.folder / "out", job.config)
    trainer.train()
    want = weights(trainer.model)
    if job.rank == 0:
        trainer.save_model(job.folder / "final")
        same(saved(job.folder / "final"), want, 0)


@pytest.mark.zero3(world_size=2)
def test_evaluation_before_training(job):
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_max_lr": 0.1}}
    load, results = loader(job, tiny.lora), []
    for evaluates in (False, True):
        config = copy.deepcopy(job.config) | {"scheduler": copy.deepcopy(scheduler)}
        trainer = tiny.trainer(load, job.folder / "out", config, max_steps=4, learning_rate=0.1, label_names=["labels"])
        before = trainer.evaluate(trainer.train_dataset[:2])["eval_loss"] if evaluates else None
        trainer.train()
        results.append(weights(trainer.model))
    same(*results)
    assert trainer.evaluate(trainer.train_dataset[:2])["eval_loss"] < before


@pytest.mark.zero3(world_size=2)
def test_resume_from_the_adapter_alone(job):
    load, options = loader(job, tiny.lora), {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    for name, resume in (("run", None), ("resumed", str(job.folder / "run/checkpoint-2"))):
        trainer = tiny.trainer(load, job.folder / name, copy.deepcopy(job.config), save_only_model=True, **options)
        trainer.train(resume_from_checkpoint=resume)
        dist.barrier()
    same(saved(job.folder / "resumed/checkpoint-4"), saved(job.folder / "run/checkpoint-4"))
