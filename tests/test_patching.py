"""Patches are applied whole or not at all."""

import importlib
import sys
import threading
import warnings

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import same, saved
from peft import get_peft_model_state_dict

import ds_peft_patch
from ds_peft_patch import errors, versions
from ds_peft_patch.patching import Patch, Patcher


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a module, and returns a function that imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    errors.warn_once.cache_clear()

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return lambda: importlib.import_module(name)

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def doubled(call, argument):
    """Needs the target to have `argument`."""
    return 2 * call()


@pytest.mark.parametrize("changed", ["", "def target(renamed): return 1"])
def test_changed_target_takes_down_its_whole_patch_and_those_that_need_it(library, changed):
    early, late = library("early", "def target(argument=0): return 1"), library("late", changed)
    patcher = Patcher()
    broken, other = Patch(patcher, "broken"), Patch(patcher, "other")
    dependent = Patch(patcher, "dependent", needs=(broken,))
    for patch, module in [(broken, "early"), (broken, "late"), (other, "early"), (dependent, "early")]:
        patch.wraps(f"{module}:target")(doubled)
    patcher.enable()
    assert early().target() == 1
    patcher.start()
    assert early().target() == 8
    with pytest.warns(ds_peft_patch.PatchWarning, match="late has changed.*not in force: broken, dependent") as warned:
        for _ in range(2):
            late()
            assert [status.state for status in patcher.status().values()] == ["failed", "applied", "failed"]
            assert patcher.status()["dependent"].reason.startswith("needs broken, but late has changed")
            patcher.start()
            assert early().target() == 2
            patcher.disable()
            assert not hasattr(early().target, "__wrapped__")
            patcher.enable()
    assert len(warned) == 1
    patcher.disable()


def test_target_that_is_named_in_the_middle_of_its_import(library, monkeypatch):
    """As diffusers' `training_utils` is, which imports the module that brings its patch in."""
    patcher = Patcher()
    patch = Patch(patcher, "patch")
    patcher.enable()
    monkeypatch.setattr(sys, "declare", lambda: patch.wraps("halfway:target")(doubled), raising=False)
    module = library("halfway", "import sys; sys.declare()\ndef target(argument=0): return 1")()
    patcher.start()
    assert (module.target(), patcher.status()["patch"].state) == (2, "applied")
    patcher.disable()


def test_change_in_one_library_leaves_a_patch_on_for_the_others(library):
    sound, changed = library("sound", "def target(argument=0): return 1"), library("changed", "")
    patcher = Patcher()
    patch = Patch(patcher, "both")
    for module in ("sound", "changed"):
        patch.wraps(f"{module}:target")(doubled)
    patcher.enable()
    patcher.start()
    with pytest.warns(ds_peft_patch.PatchWarning, match="not in force: both for changed"):
        changed()
    assert sound().target() == 2
    assert patcher.status()["both"] == ("failed", "to sound; changed has changed (AttributeError: it has no target)")
    patcher.disable()


def test_old_library_is_left_alone_and_the_others_go_on(library, monkeypatch):
    source = "__version__ = '0.3.1'\ndef target(argument=0): return 1"
    old, other = library("aged", source), library("other", source)
    monkeypatch.setitem(versions.SUPPORTED, "aged", (0, 4))
    patcher = Patcher()
    for patch in (Patch(patcher, "needs_it", libraries=("aged",)), Patch(patcher, "can_do_without")):
        patch.wraps("aged:target")(doubled)
        patch.wraps("other:target")(doubled)
    patcher.enable()
    patcher.start()
    assert other().target() == 4
    with pytest.warns(
        ds_peft_patch.PatchWarning, match="older than 0.4.*: needs_it, can_do_without for aged"
    ) as warned:
        assert (old().target(), other().target()) == (1, 2)
    assert len(warned) == 1
    assert patcher.status() == {
        "needs_it": ("skipped", "aged 0.3.1 is older than 0.4"),
        "can_do_without": ("applied", "to other; aged 0.3.1 is older than 0.4"),
    }
    patcher.disable()


@pytest.mark.zero3(world_size=1)
def test_core_starts_whole_or_not_at_all(job):
    ds_peft_patch.disable()
    engine, optimizer = deepspeed.DeepSpeedEngine, deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3
    originals = engine.forward, optimizer.step, torch.nn.Module._apply
    del optimizer._optimizer_step
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ds_peft_patch.enable()
        told = ds_peft_patch.status()
        assert job.partition(torch.nn.Linear(2, 2)).weight.shape == (0,)
    assert [warning.category for warning in warned].count(ds_peft_patch.PatchWarning) == 1
    assert {name for name, status in told.items() if status.state != "failed"} == {"single_rank", "trainer_checkpoints"}
    assert ds_peft_patch.status() == told
    assert (engine.forward, optimizer.step, torch.nn.Module._apply) == originals


@pytest.mark.zero3(world_size=2)
def test_engine_starts_under_another_librarys_opaque_wrapper(job):
    ds_peft_patch.disable()
    init = deepspeed.DeepSpeedEngine.__init__
    deepspeed.DeepSpeedEngine.__init__ = lambda self, *args, **kwargs: init(self, *args, **kwargs)
    ds_peft_patch.enable()
    plain, model, _ = job.trained()
    same(get_peft_model_state_dict(model), get_peft_model_state_dict(plain))


def leftovers(*models):
    """Whatever of the plugin's can still run: threads, and hooks and wrappers on modules and parameters."""
    found = [thread.name for thread in threading.enumerate() if "ds_peft_patch" in thread.name]
    for module in [module for model in models for module in model.modules()]:
        found += [name for name in ("forward", "_call_impl") if name in vars(module)]
        found += [type(module._parameters)] * type(module._parameters).__module__.startswith("ds_peft_patch")
        for param in module.parameters(recurse=False):
            found += [*(param._backward_hooks or {}).values(), *[type(param)] * (type(param) is not torch.nn.Parameter)]
    exit_hooks = sys.modules["multiprocessing.util"]._finalizer_registry.values()
    return found + [hook for hook in exit_hooks if "ds_peft_patch" in getattr(hook._callback, "__module__", "")]


@pytest.mark.zero3(world_size=2)
def test_disable_leaves_nothing_behind_and_enable_resumes(job):
    plain, model, _ = job.trained()
    frozen_plain, frozen = job.pair()
    frozen(tiny.ids())
    assert leftovers(model, frozen)
    ds_peft_patch.disable()
    assert not leftovers(model, frozen)
    ds_peft_patch.enable()
    if job.rank == 0:
        same(get_peft_model_state_dict(model), get_peft_model_state_dict(plain))
        same(frozen(tiny.ids()).logits, frozen_plain(tiny.ids()).logits)
    dist.barrier()


@pytest.mark.zero3(world_size=3, timeout=40)
def test_rank_that_disables_first_still_serves_a_save(job):
    plain, model, _ = job.trained()
    if job.rank == 0:
        model.save_pretrained(job.folder / "adapter")
    with ds_peft_patch.disabled():
        dist.barrier()
    same(saved(job.folder / "adapter"), get_peft_model_state_dict(plain))
    if job.rank == 1:
        with ds_peft_patch.disabled():
            pass
    dist.barrier()
    with ds_peft_patch.disabled():
        dist.barrier()
    same(get_peft_model_state_dict(model), get_peft_model_state_dict(plain))
