"""Trainer's `resume_from_checkpoint`, between any numbers of ranks and no DeepSpeed, which is written as 0 ranks."""

import functools
import itertools
import json
import os
import pickle
import shutil
import tarfile

import diffusers
import peft
import pytest
import tiny
import torch
import transformers as tf
from harness import same, saved, weights
from resuming import contents, distance, masters, moments, on_ranks, same_batch

import ds_peft_patch
from ds_peft_patch.checkpoints import pickles
from ds_peft_patch.patches import CORE

pytestmark = pytest.mark.standin
SETTINGS = {
    "fp32": {},
    "bf16": {"bf16": True},
    "fp32 offloaded": {"offload": True},
    "bf16 offloaded": {"bf16": True, "offload": True},
}


class Trainer(tiny.Trainer):
    def create_optimizer(self, *args):
        """transformers 4 makes its scheduler before DeepSpeed drops an empty group, which newer torch refuses."""
        optimizer = super().create_optimizer(*args)
        if tiny.OLD_STACK and self.is_deepspeed_enabled and hasattr(optimizer, "param_groups"):
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        loss = same_batch(model, self.state.global_step) * (1 if model.training else self.state.global_step)
        return (loss, {"logits": loss[None]}) if return_outputs else loss


class Snapshots(tf.TrainerCallback):
    """What the optimizer has as the third step begins."""

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 2 and self.trainer:
            self.halfway = masters(model), moments(model, self.trainer.optimizer)


def with_norm(model):
    """Trainer gives the norm a group of its own."""
    return tiny.lora(model, modules_to_save=["model.norm"])


def injected(model):
    torch.manual_seed(5)
    model.add_adapter(peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
    return model


def run(folder, name, ranks, resume=None, adapt=with_norm, settings=(), plugin=True, looks=False, **options):
    """Four steps. Returns the masters and moments halfway if it `looks`, the masters at the end, and all weights."""
    kind = options.pop("trainer", Trainer)
    if not (folder / "base").exists():
        on_ranks(1, folder, lambda job: (torch.manual_seed(0), job.save(tiny.llama())))

    def work(job):
        if not plugin:
            ds_peft_patch.disable()
        config = job.config | {"train_batch_size": "auto", "gradient_clipping": "auto"} if ranks else None
        given = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02, "adam_epsilon": 1e-3, "weight_decay": 0.1}
        given |= {"use_cpu": tiny.device() == "cpu", "report_to": [], "disable_tqdm": True, "optim": "adamw_torch"}
        given |= {"per_device_train_batch_size": 1, "max_grad_norm": 0.0, "label_names": ["labels"]}
        given |= {"dataloader_pin_memory": False, "bf16": job.dtype == torch.bfloat16}
        if not ranks:
            for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
                del os.environ[variable]
        args = tf.TrainingArguments(folder / name, deepspeed=config, **given | options)
        model, data = adapt(tiny.LlamaForCausalLM.from_pretrained(folder / "base")), [{"labels": [1]}] * 24
        snapshots = Snapshots()
        trainer = kind(model, args, train_dataset=data, eval_dataset=data[:6], callbacks=[snapshots])
        trainer.model_accepts_loss_kwargs, snapshots.trainer = False, looks and trainer
        trainer.train(resume_from_checkpoint=resume and str(folder / resume))
        result = getattr(snapshots, "halfway", None), masters(model), weights(model)
        torch.save(result, folder / f"{name}.{job.rank}")

    on_ranks(ranks or 1, folder, work, **dict(settings))
    return torch.load(folder / f"{name}.0", "cpu")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @functools.cache
    def made(ranks, setting):
        folder = tmp_path_factory.mktemp("run")
        return folder, run(folder, "first", ranks, settings=SETTINGS[setting], looks=True)

    return made


def pairs():
    for setting, (first, second) in itertools.product(SETTINGS, itertools.product(range(4), repeat=2)):
        marks = [pytest.mark.versions] if {first, second} in ({0, 2}, {2, 3}) and setting == "fp32" else []
        if first or second:
            yield pytest.param(first, second, setting, marks=marks, id=f"{first} to {second}, {setting}")


@pytest.mark.parametrize(("first", "second", "setting"), list(pairs()))
def test_resumed_run_equals_the_uninterrupted(uninterrupted, first, second, setting):
    folder, (halfway, end, _) = uninterrupted(first, setting)
    before = contents(folder / "first")
    got, result, _ = run(folder, f"on{second}", second, "first/checkpoint-2", settings=SETTINGS[setting], looks=True)
    same(got, halfway, 0)
    # With Adam afresh it is off by more than half. In bf16, autocast and each number of ranks round in their own ways.
    assert distance(result, end) < (0.05 if "bf16" in setting else 1e-3) * distance(halfway[0], end)
    assert contents(folder / "first") == before


def check_resume(folder, first, second, first_options=(), second_options=(), **options):
    halfway, end, everything = run(folder, "first", first, looks=True, **options | dict(first_options))
    _, result, got = run(folder, "second", second, "first/checkpoint-2", **options | dict(second_options))
    assert distance(result, end) < 1e-3 * distance(halfway[0], end)
    same(got, everything)


@pytest.mark.versions
@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("kind", ["lora", "full", "injected", "ia3", "prompt"])
def test_kinds_of_model(tmp_path, kind, first, second):
    """With plain LoRA, Trainer's second group is empty. A whole model under ZeRO-3 is saved only as shards."""
    configs = {
        "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    adapters = {"lora": tiny.lora, "full": lambda model: model, "injected": injected}
    check_resume(tmp_path, first, second, adapt=adapters.get(kind) or (lambda m: peft.get_peft_model(m, configs[kind])))


@pytest.mark.versions
@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0)])
def test_optimizer_and_scheduler_from_the_deepspeed_config(tmp_path, first, second):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True}}
    warm_up = {"warmup_min_lr": 0, "warmup_max_lr": "auto", "warmup_num_steps": 8, "warmup_type": "linear"}
    settings = {"optimizer": optimizer, "scheduler": {"type": "WarmupLR", "params": warm_up}}
    options = {"weight_decay": 0.0, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 8}
    halfway, *_ = run(tmp_path, "first", first, settings=settings, looks=True, **options)
    got, *_ = run(tmp_path, "second", second, "first/checkpoint-2", settings=settings, looks=True, **options)
    same(got, halfway, 0)
    run(tmp_path, "alike", second, settings=settings, **options)
    resumed, alike = (tmp_path / name / "checkpoint-4" for name in ("second", "alike"))
    if second:
        files = [next(path.glob("*/*rank_0*model_states.pt")) for path in (resumed, alike)]
        assert len({str(torch.load(path, "cpu", weights_only=False)["lr_scheduler"]) for path in files}) == 1
    else:
        assert len({str(torch.load(path / "scheduler.pt")["_last_lr"]) for path in (resumed, alike)}) == 1


@pytest.mark.versions
def test_save_only_model_resumes_and_serves_the_best_model(tmp_path):
    options = {"save_only_model": True, "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    *_, best = run(tmp_path, "first", 2, **options)
    *_, want = run(tmp_path, "plain", 0, **options)
    same(best, want)
    assert json.loads((tmp_path / "first/checkpoint-4/trainer_state.json").read_text())["best_metric"]
    assert distance(*(saved(tmp_path / f"first/checkpoint-{step}") for step in (2, 4))) > 0.05
    results = [run(tmp_path, f"on{ranks}", ranks, "first/checkpoint-2")[2] for ranks in (0, 3)]
    same(*results)


def with_new_tokens(seed, adapt):
    def resize(model):
        torch.manual_seed(seed)
        model.resize_token_embeddings(95, mean_resizing=False)
        return adapt(model)

    return {"adapt": resize}


@pytest.mark.versions
@pytest.mark.parametrize("adapt", [tiny.lora, injected])
@pytest.mark.parametrize(("first", "second"), [(2, 3), (0, 2), (2, 0)])
def test_frozen_rows_of_new_tokens_are_restored(tmp_path, first, second, adapt):
    check_resume(tmp_path, first, second, with_new_tokens(1, adapt), with_new_tokens(2, adapt))


@pytest.mark.versions
@pytest.mark.parametrize(
    "adapt", [injected, lambda model: model.model.requires_grad_(False) and model], ids=["lora", "head"]
)
def test_frozen_weights_are_left_out_where_trainer_leaves_them_out(tmp_path, adapt):
    _, _, want = run(tmp_path, "first", 1, adapt=adapt)
    content = torch.load(next(tmp_path.glob("first/checkpoint-2/*/*model_states.pt")), "cpu", weights_only=False)
    assert (content["frozen_param_fragments"] is None) == (adapt is injected)
    refuses_pickles = tiny.older(torch, "2.6") and not tiny.older(tf, "4.52")  # Trainer does, without the plugin.
    if not tiny.on_standin() and not refuses_pickles:
        same(run(tmp_path, "stock", 1, "first/checkpoint-2", adapt=adapt, plugin=False)[2], want)


class DiffusionTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        noise = functools.partial(tiny.noise, seed=self.state.global_step)
        return model(noise(1, 8), 1, noise(1, 8), noise(1, 3, 8))[0].square().mean()


class LoraTrainer(DiffusionTrainer):
    """Trainer would save all of a model that is not transformers'."""

    def save_model(self, output_dir, _internal_call):
        if self.args.should_save:
            self.model.save_lora_adapter(output_dir)


class PipelineTrainer(DiffusionTrainer):
    """A pipeline's file puts the part's name before each key."""

    def save_model(self, output_dir, _internal_call):
        layers = peft.get_peft_model_state_dict(self.model)
        diffusers.FluxPipeline.save_lora_weights(output_dir, layers, is_main_process=self.args.should_save)


def prior(_, frozen="nothing"):
    torch.manual_seed(5)
    model = diffusers.PriorTransformer(2, 4, num_layers=1, embedding_dim=8, num_embeddings=3)
    model.add_adapter(peft.LoraConfig(r=3, target_modules=["to_v"], init_lora_weights=False))
    for name, param in model.named_parameters():
        param.requires_grad_(param.requires_grad and frozen not in name)
    return model


@pytest.mark.parametrize(
    ("trainer", "frozen", "is_small"),
    [
        (DiffusionTrainer, "nothing", False),
        *[(each, "nothing", True) for each in (LoraTrainer, PipelineTrainer)],
        *[(each, "lora_A", False) for each in (LoraTrainer, PipelineTrainer)],
    ],
)
def test_diffusers_base_is_left_out_where_only_its_lora_is_saved(tmp_path, trainer, frozen, is_small):
    check_resume(tmp_path, 2, 3, adapt=functools.partial(prior, frozen=frozen), trainer=trainer)
    content = torch.load(next(tmp_path.glob("first/checkpoint-2/*/*model_states.pt")), "cpu", weights_only=False)
    assert (content["frozen_param_fragments"] is None) == is_small


class ScalingTrainer(Trainer):
    """accelerate makes a loss scaler only on a GPU."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8.0)


@pytest.mark.cpu("torch's loss scaler does not know the stand-in")
def test_loss_scale_goes_between_accelerate_and_deepspeed(tmp_path):
    def arguments(ranks):
        return {"settings": {"fp16": True}, "fp16": True} if ranks else {"trainer": ScalingTrainer}

    for first, second in ((0, 2), (2, 0)):
        run(tmp_path, f"from{first}", first, **arguments(first))
        run(tmp_path, f"on{second}", second, f"from{first}/checkpoint-2", **arguments(second))
    content = torch.load(next(tmp_path.glob("on2/checkpoint-4/*/*optim_states.pt")), weights_only=False)
    assert content["optimizer_state_dict"]["loss_scaler"].cur_scale == 8
    assert torch.load(tmp_path / "on0/checkpoint-4/scaler.pt")["scale"] == 64


@pytest.mark.parametrize(
    ("first", "second", "file", "adapt", "message"),
    [
        (2, 0, "*/*rank_1*optim*", with_norm, "rank_1.*optim_states.pt is cut off"),
        (0, 2, "optimizer.pt", with_norm, "optimizer.pt is cut off"),
        (0, 2, "adapter_model.safetensors", with_norm, "adapter_model.safetensors is cut off"),
        (0, 2, None, tiny.lora, "another model or optimizer"),
    ],
)
def test_faults_are_named(tmp_path, first, second, file, adapt, message):
    run(tmp_path, "first", first)
    for path in (tmp_path / "first/checkpoint-2").glob(file) if file else ():
        path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(AssertionError, match=f"(?s)(CheckpointError: [^\n]*{message}.*){{{second or 1}}}"):
        run(tmp_path, "second", second, "first/checkpoint-2", adapt=adapt)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.cpu("a job without DeepSpeed")
def test_job_without_deepspeed_runs_no_code_from_the_files_and_starts_no_core(tmp_path):
    _, end, _ = run(tmp_path, "first", 2)
    for path in tmp_path.glob("first/checkpoint-2/*/*model_states.pt"):
        torch.save(torch.load(path, weights_only=False) | {"own": Trap(tmp_path / "ran")}, path, pickle)

    def watching(model):
        model.register_forward_hook(lambda *_: pytest.fail("the core has started") if CORE.on else None)
        return with_norm(model)

    same(run(tmp_path, "second", 0, "first/checkpoint-2", adapt=watching)[1], end)
    assert not (tmp_path / "ran").exists()


@pytest.mark.cpu("reads files in this process")
def test_archives_that_torch_would_interpret_are_refused(tmp_path):
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(str(tmp_path / "script.pt"))
    with tarfile.open(tmp_path / "tar.pt", "w") as archive:
        archive.add(tmp_path / "script.pt", "storages")
    for name in ("script.pt", "tar.pt"):
        with pytest.raises(ds_peft_patch.ZeroPatchError, match="could run code"):
            pickles.load(tmp_path / name)


def test_shards_that_were_deleted_to_save_space(tmp_path):
    run(tmp_path, "first", 2)
    shutil.copytree(tmp_path / "first/checkpoint-2", tmp_path / "bare", ignore=shutil.ignore_patterns("global_*"))
    for path in tmp_path.glob("first/checkpoint-2/*/*optim_states.pt"):
        path.unlink()
    same(run(tmp_path, "second", 0, "first/checkpoint-2")[1], run(tmp_path, "stock", 0, "bare", plugin=False)[1], 0)
