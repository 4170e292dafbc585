"""A job that uses no ZeRO-3 does not notice the plugin, and the first use starts all of its core."""

import ctypes
import faulthandler
import functools
import os
import pickle
import signal
import subprocess
import sys
from collections import Counter

import deepspeed
import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved
from peft import get_peft_model_state_dict
from torch import nn
from transformers.integrations import HfDeepSpeedConfig

import ds_peft_patch
from ds_peft_patch.patches import CORE
from ds_peft_patch.patching import patcher

pytestmark = pytest.mark.versions
WITHOUT_ZERO3 = """
import signal, sys, threading, warnings
import accelerate, deepspeed, peft, torch, transformers.trainer
import ds_peft_patch_launcher as launcher
from transformers.integrations import HfDeepSpeedConfig

def job():
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    live = HfDeepSpeedConfig(config)
    with deepspeed.zero.Init(enabled=False):
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 4))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"]))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.tensor([1])).sum())
    engine.step()
    peft.get_peft_model_state_dict(model), model.merge_and_unload()

def code():
    tops = {"torch", *sys.stdlib_module_names}
    modules = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in tops}
    found = {f"{name}.{key}": value for name, module in modules.items() for key, value in vars(module).items()}
    classes = {id(value): value for value in found.values() if issubclass(type(value), type)}.values()
    found |= {f"{cls.__module__}.{cls.__name__}.{key}": value for cls in classes for key, value in vars(cls).items()}
    kinds = (type(code), type(len), type(str.join), classmethod, staticmethod, property)
    found = {name: value for name, value in found.items() if issubclass(type(value), kinds)}
    found |= {number: signal.getsignal(number) for number in signal.valid_signals()}
    hooks = [len(value) for name, value in vars(torch.nn.modules.module).items() if name.endswith("_hooks")]
    return found | {"threads": threading.active_count(), "hooks": sum(hooks)}

def compare():
    job()
    before = code()
    import ds_peft_patch
    warnings.simplefilter("error", ds_peft_patch.PatchWarning)
    job()
    ours = lambda value: "ds_peft_patch" in repr(getattr(getattr(value, "fget", value), "__code__", ""))
    changed = [name for name, value in code().items() if before.get(name, value) is not value or ours(value)]
    changed = [str(name).removeprefix("torch.nn.modules.sparse.") for name in changed]
    return [sorted(changed), sorted({s.state for name, s in ds_peft_patch.status().items() if "diffusers" not in name})]

launcher.prepare()
outcome = launcher.run_forked(compare, 2, 100)
assert outcome.ok, outcome.report()
print(outcome.ranks[0].value)
"""


def test_without_zero3_only_the_embedding_changes():
    run = subprocess.run([sys.executable, "-c", WITHOUT_ZERO3], capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1] == str([["Embedding.forward", "Embedding.from_pretrained"], ["applied"]])


def restart():
    """An earlier test may have started the core in the process that the ranks are forked from."""
    ds_peft_patch.disable()
    ds_peft_patch.enable()
    assert not CORE.on


@pytest.mark.zero3(world_size=1)
@pytest.mark.parametrize("trigger", ["Init", "Init of a module", "initialize", "config"])
def test_first_use_starts_the_core_as_status_has_told(job, trigger):
    restart()
    told, model = ds_peft_patch.status(), nn.Linear(3, 2)
    {
        "Init": lambda: deepspeed.zero.Init(config_dict_or_path=job.config),
        "Init of a module": lambda: job.partition(model),
        "initialize": lambda: job.engine(model),
        "config": lambda: HfDeepSpeedConfig(job.config),
    }[trigger]()
    assert ds_peft_patch.status() == told
    assert all(patcher.patches[name].on for name in told)
    assert model.weight.shape == (2, 3)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("moment", ["before it is entered", "inside it"])
def test_plugin_comes_after_init_is_made(job, moment):
    ds_peft_patch.disable()
    init, start = deepspeed.zero.Init(config_dict_or_path=job.config), deepspeed.DeepSpeedEngine.__init__
    if moment == "before it is entered":
        ds_peft_patch.enable()
    with init:
        ds_peft_patch.enable()
        model = nn.Linear(3, 2)
    assert model(tiny.noise(3)).shape == model.bias.shape == (2,)
    assert deepspeed.DeepSpeedEngine.__init__.__wrapped__ is start


@pytest.mark.zero3(world_size=3, timeout=40)
def test_ranks_may_start_on_both_sides_of_a_barrier(job):
    """As under accelerate's `main_process_first`."""
    path = job.save(tiny.llama())
    restart()
    if job.rank:
        dist.barrier()
    with job.zero3():
        if not job.rank:
            dist.barrier()
        model = tiny.LlamaForCausalLM.from_pretrained(path)
    assert all(hasattr(param, "ds_id") for param in model.parameters())


@pytest.mark.zero3(world_size=2)
def test_what_was_set_up_before_the_start_goes_on(job):
    restart()
    save, read, handled = functools.partial(torch.save), peft.get_peft_model_state_dict, []
    with (job.folder / f"stack{job.rank}").open("w+") as file:
        signal.signal(signal.SIGUSR2, lambda *_: handled.append(True))
        faulthandler.register(signal.SIGUSR2, file, chain=True)
        plain, model, _ = job.trained()
        getattr(ctypes.CDLL(None), "raise")(signal.SIGUSR2)
        assert os.path.getsize(file.name)
    assert handled
    assert pickle.loads(pickle.dumps(save)).func is torch.save
    assert all(type(value) is torch.Tensor for value in read(model).values())
    model.save_pretrained(job.folder / "adapter")
    same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(89, 3), nn.Linear(3, 3)

    def forward(self, ids):
        hidden = self.table(ids)
        return self.inner.to(hidden.dtype)(hidden)


@pytest.mark.cpu("compares with the unpatched compiler")
@pytest.mark.zero3(world_size=1)
@pytest.mark.skipif(tiny.older(torch, "2.6"), reason="Dynamo cannot trace Module.to")
@pytest.mark.parametrize("started", [False, True])
def test_ordinary_model_compiles_to_one_graph_and_exports(job, started):
    restart()
    if started:
        job.partition(nn.Linear(2, 2))
    model, ids = Casting(), tiny.ids()
    same(torch.compile(model, fullgraph=True, backend="eager")(ids), model(ids), 0)
    for strict in (False, True):
        same(torch.export.export(model.table, (ids,), strict=strict).module()(ids), model.table(ids), 0)


@pytest.mark.zero3(world_size=1)
def test_each_method_of_deepspeed_is_wrapped_once(job):
    job.engine(nn.Linear(2, 2))
    owners = [module for name, module in sys.modules.copy().items() if name.startswith("deepspeed")]
    owners += {value for module in owners for value in vars(module).values() if issubclass(type(value), type)}
    layers = Counter()
    for owner in owners:
        for name, function in vars(owner).items():
            function = getattr(function, "__func__", function) if type(function) is classmethod else function
            while type(function) is type(restart):
                layers[owner, name] += function.__code__.co_name == "routed"
                function = getattr(function, "__wrapped__", None)
    assert layers[deepspeed.DeepSpeedEngine, "backward"] == max(layers.values()) == 1


@pytest.mark.cpu("the stand-in has no profiler")
@pytest.mark.zero3(world_size=2)
def test_profiler_shows_the_phases_in_order(job):
    *_, engine = job.configure(zero={"stage3_max_reuse_distance": 0}).trained()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job.train(engine, steps=1)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name.partition("::")[2] for event in events if event.name.startswith("ds_peft_patch::")]
    phases = ["forward", "backward", "finish_backward", "step", "release_all", "renew"]
    assert [name for name in dict.fromkeys(names) if name in phases] == phases
    assert {"meet", "gather_block", "await_block"} <= set(names)
