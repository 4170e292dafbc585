"""`engine.load_checkpoint` on another number of ranks, and DeepSpeed's other loaders."""

import contextlib
import copy
import os
import shutil
import warnings

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed.utils.zero_to_fp32 import load_state_dict_from_zero_checkpoint
from harness import MemoryPeak, same, weights
from resuming import adam, contents, distance, masters, moments, on_ranks, same_batch, start, train

import ds_peft_patch

pytestmark = [pytest.mark.versions, pytest.mark.standin]
WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 8, "warmup_type": "linear"}}
ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "torch_adam": True}}


def built(job, seed=0, adapt=tiny.lora, **sizes):
    torch.manual_seed(seed)
    return job.partition(adapt(tiny.llama(**sizes)).to(tiny.device(), job.dtype))


def stop_and_resume(folder, ranks, make=None, first=None, second=None, share=1e-3):
    """The second job's weights must be off by no more than this share of what its steps change."""
    make = make or (lambda job, seed: start(job, built(job, seed)))

    def whole_run(job):
        train(engine := make(job, 0), range(2))
        engine.save_checkpoint(folder / "ckpt", client_state={"epoch": 7})
        halfway = masters(engine.module)
        train(engine, range(2, 4))
        torch.save((halfway, masters(engine.module), weights(engine.module)), folder / f"want.{job.rank}")

    def resumed(job):
        halfway, end, everything = torch.load(folder / "want.0", "cpu")
        engine = make(job, 1)
        path, own = engine.load_checkpoint(folder / "ckpt")
        assert (own["epoch"], engine.global_steps, os.path.exists(path)) == (7, 2, True)
        same(masters(engine.module), halfway, 0)
        train(engine, range(2, 4))
        assert distance(masters(engine.module), end) < share * distance(halfway, end)
        frozen = {name: value for name, value in weights(engine.module).items() if name not in end}
        same(frozen, {name: everything[name] for name in frozen}, 0)

    on_ranks(ranks[0], folder, whole_run, **first or {})
    before = contents(folder / "ckpt")
    on_ranks(ranks[1], folder, resumed, **second or {})
    assert contents(folder / "ckpt") == before


@pytest.mark.parametrize("ranks", [(2, 3), (3, 1), (1, 2)], ids=str)
def test_frozen_weights_scheduler_and_counters_come_along(tmp_path, ranks):
    settings = {"scheduler": WARM_UP, "threshold": 100}
    stop_and_resume(tmp_path, ranks, first=settings, second=settings)


def test_groups_are_cut_in_other_places(tmp_path):
    def make(job, seed):
        def in_two(params):
            return adam([{"params": params[::2], "lr": 0.03 if seed == 0 else 1.0}, {"params": params[1::2]}])

        return start(job, built(job, seed, adapt=lambda model: model, tie_word_embeddings=True), in_two)

    sizes = [{"zero": {"sub_group_size": size}} for size in (1500, 700)]
    stop_and_resume(tmp_path, (3, 2), make, *sizes)


@pytest.mark.parametrize("offloaded", [0, 1])
def test_between_torchs_adam_and_deepspeeds(tmp_path, cpu_adam, offloaded):
    def make(job, seed):
        if seed == offloaded:
            job.configure(offload=True, optimizer=ADAMW | {"params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}})
        model = built(job, seed)
        return start(job, model, None if seed == offloaded else adam, model_parameters=model.parameters())

    stop_and_resume(tmp_path, (2, 2 + offloaded), make)


@pytest.mark.parametrize("kind", ["SGD", "NAdam", "Adafactor"])
def test_other_optimizers(tmp_path, kind):
    makers = {
        "SGD": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
        "NAdam": lambda params: torch.optim.NAdam(params, lr=0.01, eps=1e-3),
        "Adafactor": lambda params: transformers.Adafactor(params, lr=0.01, relative_step=False),
    }
    stop_and_resume(tmp_path, (2, 3), lambda job, seed: start(job, built(job, seed), makers[kind]))


def test_weights_that_have_missed_steps_or_were_unfrozen(tmp_path):
    def make(job, seed):
        model = built(job, seed, adapt=lambda model: model)
        model.lm_head.requires_grad_(False)
        engine = deepspeed.initialize(model=model, optimizer=adam(model.parameters()), config=job.config)[0]
        model.lm_head.requires_grad_(True)
        engine.register_forward_pre_hook(lambda *_: model.model.norm.requires_grad_(engine.global_steps != 1) and None)
        step = engine.step
        engine.step = lambda: (step(), model.model.norm.requires_grad_(True))
        return engine

    stop_and_resume(tmp_path, (3, 2), make)


def test_loss_scale(tmp_path):
    def first(job):
        train(engine := start(job, built(job)), range(1))
        engine.backward(same_batch(engine, 1) * float("inf"))
        engine.step()
        engine.backward(same_batch(engine, 1) * float("inf"))
        engine.step()
        engine.save_checkpoint(tmp_path)
        return engine.optimizer.loss_scale, engine.optimizer.loss_scaler.cur_iter, engine.skipped_steps

    def second(job):
        (engine := start(job, built(job))).load_checkpoint(tmp_path)
        return engine.optimizer.loss_scale, engine.optimizer.loss_scaler.cur_iter, engine.skipped_steps

    want = on_ranks(2, tmp_path, first, fp16=True)[0]
    assert want == [32, 3, 2]
    assert on_ranks(3, tmp_path, second, fp16=True) == [want] * 3


def save_two_steps(job):
    train(engine := start(job, built(job)), range(2))
    engine.save_checkpoint(job.folder / "ckpt")
    torch.save((masters(engine.module), moments(engine.module)), job.folder / f"want.{job.rank}")
    return engine.global_steps


def load_and_compare(job):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(2):
            (engine := start(job, built(job, 1))).load_checkpoint(job.folder / "ckpt")
    same((masters(engine.module), moments(engine.module)), torch.load(job.folder / "want.0"), 0)
    return [str(each.message) for each in warned if each.category is ds_peft_patch.PatchWarning]


@pytest.mark.cpu("stock DeepSpeed has hazards of its own on the stand-in")
def test_checkpoint_from_without_the_plugin_and_the_changed_batch(tmp_path):
    on_ranks(1, tmp_path, lambda job: (ds_peft_patch.disable(), save_two_steps(job)))
    [told], *others = on_ranks(3, tmp_path, load_and_compare)
    assert "the global batch was 1 examples when the checkpoint was saved, and is 3 now" in told
    assert others == [[], []]


def test_no_warning_if_accumulation_keeps_the_batch(tmp_path):
    on_ranks(2, tmp_path, save_two_steps)
    assert on_ranks(1, tmp_path, load_and_compare, gradient_accumulation_steps=2) == [[]]


@pytest.mark.zero3(world_size=2)
def test_each_node_has_only_its_own_files(job):
    save_two_steps(job)
    shutil.copytree(job.folder / "ckpt", own := job.folder / f"node{job.rank}")
    for path in own.glob(f"*/*rank_{1 - job.rank}_mp*"):
        path.unlink()
    (engine := start(job, built(job, 1))).load_checkpoint(own)
    same((masters(engine.module), moments(engine.module)), torch.load(job.folder / f"want.{job.rank}"), 0)


@pytest.mark.zero3(world_size=2)
def test_state_outlives_the_files(job):
    save_two_steps(job)
    (engine := start(job, built(job, 1))).load_checkpoint(job.folder / "ckpt")
    dist.barrier()
    for path in (job.folder / "ckpt").glob(f"*/*rank_{job.rank}_mp*"):
        path.write_bytes(bytes(path.stat().st_size))
    dist.barrier()
    same((masters(engine.module), moments(engine.module)), torch.load(job.folder / f"want.{job.rank}"), 0)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


FAULTS = {
    "optim cut off": (lambda step: truncate(next(step.glob("*rank_2_*optim*"))), {}, "rank_2.*optim.* is cut off"),
    "model cut off": (lambda step: truncate(next(step.glob("*rank_0_*model*"))), {}, "rank_0.*model.* is cut off"),
    "optim missing": (lambda step: next(step.glob("*rank_1_*optim*")).unlink(), {}, "rank_1.*optim.* is missing"),
    "model missing": (lambda step: next(step.glob("*rank_2_*model*")).unlink(), {}, "rank_2.*model.* is missing"),
    "folder missing": (shutil.rmtree, {}, "global_step2 is missing"),
    "latest": (lambda step: (step.parent / "latest").write_bytes(b"\x80\x00"), {}, "latest is cut off or damaged"),
    "mixed": (
        lambda step: shutil.copy(next(step.parent.glob("later/*rank_2_*optim*")), step),
        {},
        "another save|not find the same save",
    ),
    "wider": (None, {"intermediate_size": 48}, "another model: .*mlp.* has shape"),
    "deeper": (None, {"num_hidden_layers": 3}, r"another model: .*layers\.2.* is trained here"),
    "shallower": (None, {"num_hidden_layers": 1}, r"another model: it has .*layers\.1"),
    "other layers": (None, {"targets": ["k_proj", "v_proj", "down_proj"]}, "another model: it has .*q_proj"),
    "SGD": (None, {"optimizer": torch.optim.SGD}, "another optimizer: .*betas, eps, and SGD has momentum"),
}


def test_faults_raise_on_every_rank_before_any_change(tmp_path):
    def first(job):
        save_two_steps(job)
        train(engine := start(job, built(job)), range(3))
        engine.save_checkpoint(tmp_path / "ckpt", "later", save_latest=False)

    def second(job):
        for name, (_, changes, message) in FAULTS.items():
            sizes = dict(changes)
            targets, kind = sizes.pop("targets", ("q_proj", "v_proj", "down_proj")), sizes.pop("optimizer", adam)
            engine = start(job, model := built(job, 1, lambda m, t=targets: tiny.lora(m, t), **sizes), kind)
            before = weights(model), masters(model)
            with pytest.raises(ds_peft_patch.ZeroPatchError, match=message):
                engine.load_checkpoint(tmp_path / name, load_module_strict=False)
            same((weights(model), masters(model)), before, 0)
            train(engine, range(1))

    on_ranks(3, tmp_path, first)
    for name, (damage, _, _) in FAULTS.items():
        shutil.copytree(tmp_path / "ckpt", tmp_path / name)
        if damage:
            damage(tmp_path / name / "global_step2")
    on_ranks(2, tmp_path, second)


class Blockwise(torch.optim.SGD):
    """As an 8-bit optimizer does, it keeps something for each block of values."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["absmax"] = param.grad[:4].abs()
        super().step()


def test_state_that_cannot_be_cut_loads_only_as_it_was_saved(tmp_path):
    def engine_of(job):
        os.environ["DS_PEFT_PATCH_SKIP"] = "optimizer_shapes"
        ds_peft_patch.disable()
        ds_peft_patch.enable()
        return start(job, built(job), Blockwise)

    def first(job):
        train(engine := engine_of(job), range(1))
        engine.save_checkpoint(tmp_path)
        (again := start(job, built(job), Blockwise)).load_checkpoint(tmp_path)
        same(*(list(each.optimizer.optimizer.state.values()) for each in (again, engine)), 0)

    def second(job):
        with pytest.raises(ds_peft_patch.ZeroPatchError, match="absmax does not have a value for each"):
            (engine := engine_of(job)).load_checkpoint(tmp_path)
        assert engine.load_checkpoint(tmp_path, load_optimizer_states=False)[0]

    on_ranks(2, tmp_path, first)
    on_ranks(3, tmp_path, second)


@pytest.mark.zero3(world_size=2)
def test_renamed_adapter_is_paired_by_order_as_on_stock(job):
    train(engine := start(job, built(job)), range(2))
    engine.save_checkpoint(job.folder, exclude_frozen_parameters=True)
    torch.manual_seed(0)
    config = copy.deepcopy(engine.module.peft_config["default"])
    model = job.partition(tiny.peft.get_peft_model(tiny.llama(), config, "other").to(tiny.device()))
    with pytest.warns(ds_peft_patch.PatchWarning, match="paired by their order"):
        start(job, model).load_checkpoint(job.folder, load_module_strict=False)
    same(list(masters(model).values()), list(masters(engine.module).values()), 0)


@pytest.mark.parametrize("how", ["load_module_only", "load_optimizer_states", "no optimizer"])
def test_weights_alone(tmp_path, how):
    def first(job):
        train(engine := start(job, built(job)), range(2))
        engine.save_checkpoint(tmp_path)
        torch.save((weights(engine.module), same_batch(engine, 9).item()), tmp_path / f"want.{job.rank}")

    def second(job):
        sgd = None if how == "no optimizer" else lambda params: torch.optim.SGD(params, lr=0.0)
        engine = start(job, model := built(job, 1), sgd)
        with torch.no_grad():
            same_batch(engine, 0)  # What is kept from this must go.
        engine.load_checkpoint(tmp_path, **{how: how == "load_module_only"} if sgd else {"load_module_only": True})
        want, loss = torch.load(tmp_path / "want.0", "cpu")
        with torch.no_grad():
            assert same_batch(engine, 9).item() == pytest.approx(loss)
        train(engine, range(bool(sgd)))  # A step copies the masters to the shards.
        same(weights(model), want, 0)

    on_ranks(2, tmp_path, first, bf16=True, threshold=100)
    on_ranks(3, tmp_path, second, bf16=True, threshold=100)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("loader", ["load_module_state_dict", "custom_load_fn", "load_module_only", "zero_to_fp32"])
def test_deepspeeds_loaders_take_whole_weights(job, loader):
    job.configure(bf16=True, threshold=100)
    torch.manual_seed(3)
    other = tiny.lora(tiny.llama()).to(tiny.device(), job.dtype)
    want, engine = copy.deepcopy(other.state_dict()), job.engine(model := built(job), lr=0.0)
    if loader == "load_module_only":
        stage2 = job.config | {"zero_optimization": {"stage": 2}}
        deepspeed.initialize(model=other, optimizer=adam(other.parameters()), config=stage2)[0].save_checkpoint(
            job.folder
        )
        with pytest.raises(ds_peft_patch.ZeroPatchError, match="not saved under ZeRO-3"):
            engine.load_checkpoint(job.folder)
        engine.load_checkpoint(job.folder, load_module_only=True)
    elif loader == "zero_to_fp32":
        job.engine(job.partition(other)).save_checkpoint(job.folder)
        load_state_dict_from_zero_checkpoint(model, job.folder).to(tiny.device())
    else:
        custom = (lambda src, dst: dst.load_state_dict(src)) if loader == "custom_load_fn" else None
        engine.load_module_state_dict({"module": want}, custom_load_fn=custom)
    job.train(engine, steps=1)
    same(weights(model), dict(want), 0)


def test_accelerate_load_state(tmp_path):
    def run(job, steps):
        plugin = DeepSpeedPlugin(hf_ds_config=job.config | {"gradient_accumulation_steps": 1}, zero3_init_flag=False)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        accelerator = Accelerator(deepspeed_plugin=plugin)
        torch.manual_seed(steps[0])
        model = tiny.lora(tiny.llama())
        engine, _ = accelerator.prepare(model, adam([param for param in model.parameters() if param.requires_grad]))
        if steps[0]:
            accelerator.load_state(tmp_path / "state")
        for step in steps:
            if step == 2 and not steps[0]:
                accelerator.save_state(tmp_path / "state")
            accelerator.backward(same_batch(engine, step))
        torch.save(weights(model), tmp_path / f"{steps[0]}.{job.rank}")

    on_ranks(2, tmp_path, lambda job: run(job, range(4)))
    on_ranks(3, tmp_path, lambda job: run(job, range(2, 4)))
    same(torch.load(tmp_path / "2.0", "cpu"), torch.load(tmp_path / "0.0", "cpu"))


@pytest.mark.cpu("reads the host's memory")
def test_a_rank_needs_memory_for_its_share(tmp_path):
    """The checkpoint has three tensors for each weight. A rank has its masters already, and allocates two moments."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": int(os.environ.get("LAYERS", "12"))}

    def engine_of(job):
        with deepspeed.zero.Init(config_dict_or_path=job.config):
            return start(job, tiny.llama(**sizes))

    def first(job):
        train(engine := engine_of(job), range(1))
        engine.save_checkpoint(tmp_path)

    def second(job):
        engine = engine_of(job)
        with MemoryPeak() as peak:
            engine.load_checkpoint(tmp_path)
        return peak.bytes

    on_ranks(2, tmp_path, first)
    size = sum(path.stat().st_size for path in tmp_path.glob("*/*.pt"))
    needed = max(on_ranks(4, tmp_path, second))
    print(f"{needed >> 20} MB for a checkpoint of {size >> 20} MB")
    assert needed < size * 2 / 3 / 4 * 1.2


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("others", ["in a barrier", "training"])
def test_one_rank_saves_a_checkpoint(job, others):
    train(engine := start(job.configure(threshold=100), built(job)), range(2))
    want = masters(engine.module), moments(engine.module), weights(engine.module)
    if job.rank == 0:
        engine.save_checkpoint(job.folder, client_state={"epoch": 3})
    train(engine, [2] * (others == "training"))
    dist.barrier()
    with ds_peft_patch.disabled() if tiny.device() == "cpu" and not tiny.OLD_STACK else contextlib.nullcontext():
        _, own = (engine := start(job, built(job, 1))).load_checkpoint(job.folder)
        same((masters(engine.module), moments(engine.module), weights(engine.module)), want, 0)
    assert (own["epoch"], engine.global_steps) == (3, 2)


@pytest.mark.zero3(world_size=2)
def test_a_lone_save_that_cannot_be_made_raises(job):
    engine = start(job, built(job))
    if job.rank == 0:
        (job.folder / "global_step0/zero_pp_rank_1_mp_rank_00_model_states.pt").mkdir(parents=True)
        with pytest.raises(ds_peft_patch.PeerError, match="rank 1 failed while saving"):
            engine.save_checkpoint(job.folder)
        assert not (job.folder / "latest").exists()
        with pytest.raises(ds_peft_patch.RankMismatchError):
            engine.save_checkpoint(job.folder, client_state={"generator": torch.get_rng_state()})
    dist.barrier()
