import copy
import os
import pickle
import subprocess
import sys

import deepspeed
import peft
import pytest
import tiny
import torch
from harness import same
from peft import get_peft_model_state_dict
from torch import nn

import ds_peft_patch
from ds_peft_patch import settings, versions


def python(code, **env):
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.strip().splitlines()[-1]


STATES = "print(*sorted({status.state for status in ds_peft_patch.status().values()}))"


def test_import_is_light_and_leaves_every_patch_pending():
    heavy = "{'torch', 'deepspeed', 'peft', 'transformers', 'numpy'}"
    assert python(f"import sys, ds_peft_patch; assert not {heavy} & sys.modules.keys(); {STATES}") == "pending"


def test_zero_keeps_it_off():
    assert python(f"import ds_peft_patch; ds_peft_patch.enable(); {STATES}", DS_PEFT_PATCH="0") == "skipped"


def test_import_after_the_libraries_rebinds_their_functions():
    code = "from peft import get_peft_model_state_dict as f; before = [f]; import ds_peft_patch"
    assert python(f"{code}; print(f.__wrapped__ is before[0])") == "True"


def test_no_patch_fails_on_the_installed_versions():
    waiting = {name: status for name, status in ds_peft_patch.status().items() if status.state != "applied"}
    assert not waiting


@pytest.mark.zero3(world_size=1)
def test_disable_restores_the_originals(job):
    def targets():
        classes = [nn.Embedding, nn.Module, nn.Parameter, peft.tuners.lora.Linear, peft.PeftModel, tiny.Trainer]
        classes += [deepspeed.zero.Init, deepspeed.DeepSpeedEngine, torch.distributed.ProcessGroup]
        found = [getattr(value, "__func__", value) for cls in classes for value in vars(cls).values()]
        return [*found, get_peft_model_state_dict, sys.exit]

    def ours():
        return [f for f in targets() if "ds_peft_patch" in getattr(getattr(f, "__code__", None), "co_filename", "")]

    job.partition(nn.Linear(2, 2))
    patched = len(ours())
    assert patched > 20
    with ds_peft_patch.disabled():
        with ds_peft_patch.disabled():
            pass
        assert not ours()
        assert not nn.modules.module._global_module_registration_hooks
    ds_peft_patch.enable()
    assert len(ours()) == patched


def test_skip(monkeypatch):
    with ds_peft_patch.disabled():
        monkeypatch.setenv("DS_PEFT_PATCH_SKIP", "embedding_forward, typo")
        with pytest.warns(ds_peft_patch.PatchWarning, match="typo"):
            ds_peft_patch.enable()
        assert ds_peft_patch.status()["embedding_forward"] == ("skipped", "named in DS_PEFT_PATCH_SKIP")
        assert not hasattr(nn.Embedding.forward, "__wrapped__")
        ds_peft_patch.disable()
        monkeypatch.undo()


def test_untested_version_warns_once(monkeypatch):
    monkeypatch.setitem(versions.TESTED, "peft", ((0, 1), (0, 2)))
    with pytest.warns(ds_peft_patch.PatchWarning, match=r"not tested with .*peft .*0.1 to 0.2") as warned:
        versions.warn_if_untested()
        versions.warn_if_untested()
    assert len(warned) == 1


def test_bad_settings_fall_back_with_a_warning(monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_TIMEOUT", "soon")
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", "maybe")
    with pytest.warns(ds_peft_patch.PatchWarning, match="ignoring"):
        assert (settings.timeout(), settings.lockstep()) == (settings.DEFAULT_TIMEOUT, None)


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.compile(model, fullgraph=True, backend="eager"),
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.fx.symbolic_trace(model[0]) and model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
    ids=["compile", "script", "fx", "fx of the embedding itself", "deepcopy", "pickle"],
)
def test_unpartitioned_model_is_unaffected(convert):
    model, ids = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 2)), torch.tensor([0, 8])
    same(convert(model)(ids), model(ids), 0)
