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
from ds_peft_patch.patching import Ledger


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
    ledger = Ledger()
    broken, bystander = ledger.declare("broken"), ledger.declare("bystander")
    dependent = ledger.declare("dependent", needs=(broken,))
    for patch, module in [(broken, "early"), (broken, "late"), (bystander, "early"), (dependent, "early")]:
        patch.wraps(f"{module}:target")(doubled)
    ledger.apply_all()
    assert early().target() == 8
    with pytest.warns(ds_peft_patch.PatchWarning, match="late has changed.*not in force: broken, dependent") as warned:
        for _ in range(2):
            late()
            assert early().target() == 2
            assert [status.state for status in ledger.status().values()] == ["failed", "applied", "failed"]
            assert ledger.status()["dependent"].reason.startswith("needs broken, but late has changed")
            ledger.undo_all()
            assert not hasattr(early().target, "__wrapped__")
            ledger.apply_all()
    assert len(warned) == 1
    ledger.undo_all()


def test_old_library_is_left_alone_and_the_others_go_on(library, monkeypatch):
    source = "__version__ = '0.3.1'\ndef target(argument=0): return 1"
    old, other = library("aged", source), library("other", source)
    monkeypatch.setitem(versions.SUPPORTED, "aged", (0, 4))
    ledger = Ledger()
    for patch in (ledger.declare("needs_it", libraries=("aged",)), ledger.declare("can_do_without")):
        patch.wraps("aged:target")(doubled)
        patch.wraps("other:target")(doubled)
    ledger.apply_all()
    assert other().target() == 4
    with pytest.warns(
        ds_peft_patch.PatchWarning, match="older than 0.4.*: needs_it, can_do_without for aged"
    ) as warned:
        assert (old().target(), other().target()) == (1, 2)
    assert len(warned) == 1
    assert ledger.status() == {
        "needs_it": ("skipped", "aged 0.3.1 is older than 0.4"),
        "can_do_without": ("applied", "to other; aged 0.3.1 is older than 0.4"),
    }
    ledger.undo_all()


@pytest.mark.zero3(world_size=1)
def test_lockstep_falls_with_the_engine_tracking_that_it_needs():
    ds_peft_patch.disable()
    engine, optimizer = deepspeed.DeepSpeedEngine, deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3
    init, originals = engine.__init__, (engine.forward, optimizer.independent_gradient_partition_epilogue)
    engine.__init__ = lambda self, *args, **kwargs: init(self, *args, **kwargs)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ds_peft_patch.enable()
    assert [warning.category for warning in warned].count(ds_peft_patch.PatchWarning) == 1
    status = ds_peft_patch.status()
    assert [status[name].state for name in ("engine_tracking", "lockstep", "peft_merge")] == ["failed"] * 2 + [
        "applied"
    ]
    assert (engine.forward, optimizer.independent_gradient_partition_epilogue) == originals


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
