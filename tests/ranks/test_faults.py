"""What cannot be served becomes an error that says who, where and what to do."""

import os
import signal
import time
from unittest import mock

import psutil
import pytest
import tiny
import torch
import torch.distributed as dist
from harness import await_file, saved

import ds_peft_patch
import ds_peft_patch_launcher as launcher
from ds_peft_patch import PeerError, RankMismatchError
from ds_peft_patch.ranks import rendezvous
from ds_peft_patch.weights import transfer


@pytest.mark.zero3(world_size=3)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_write_by_one_rank(job, lockstep, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", lockstep)
    plain, model, _ = job.trained()
    elsewhere = r" \(test_faults.py:\d+\) but ranks 1, 2 are in dist.barrier \(test_faults.py:\d+\).\n.*on every rank"
    if job.rank == 0:
        with pytest.raises(RankMismatchError, match="rank 0 is merging the adapter of LlamaForCausalLM" + elsewhere):
            model.merge_and_unload()
        with pytest.raises(RankMismatchError, match="rank 0 is loading .*embed_tokens.weight" + elsewhere):
            model.load_state_dict(plain.state_dict())
    dist.barrier()
    job.same_weights(model.merge_and_unload(), plain.merge_and_unload())


@pytest.mark.zero3(world_size=2)
def test_write_gives_up_on_an_idle_rank_after_the_timeout(job, monkeypatch):
    model = tiny.lora(job.pair()[1])
    monkeypatch.setenv("DS_PEFT_PATCH_TIMEOUT", "2")
    if job.rank == 0:
        with pytest.raises(RankMismatchError, match="after DS_PEFT_PATCH_TIMEOUT seconds rank 1 is elsewhere"):
            model.merge_adapter()
        (job.folder / "done").touch()
    await_file(job.folder / "done")


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("lockstep", ["0", "1"])
def test_unequal_numbers_of_backward_calls(job, monkeypatch, lockstep):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", lockstep)
    _, _, engine = job.trained()
    with pytest.raises(RankMismatchError, match=r"(?s)rank 1 is (running|reducing).*as many batches"):
        job.train(engine, steps=1 + job.rank)
        engine.step()


@pytest.mark.zero3(world_size=2)
def test_extra_batch_against_a_barrier_and_a_skipped_backward(job, monkeypatch):
    monkeypatch.setenv("DS_PEFT_PATCH_LOCKSTEP", "0")
    plain, model, engine = job.trained()
    if job.rank == 1:
        with pytest.raises(RankMismatchError, match=r"running PeftModel.* but rank 0 is in dist.barrier"):
            job.train(engine, steps=1)
    dist.barrier()
    with pytest.raises(RankMismatchError, match="is starting backward"):
        loss = tiny.lm_loss(engine, 0, job.rank)
        engine.backward(loss) if job.rank else tiny.lm_loss(engine, 1, job.rank)
    job.same_weights(model, plain)


@pytest.mark.cpu("a fork cannot use a device at all")
@pytest.mark.zero3(world_size=2)
def test_forked_worker_is_told_at_once(job):
    _, encoder = job.pair()
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: encoder(tiny.ids()), num_workers=1, timeout=60)
    with pytest.raises(ds_peft_patch.UnsupportedError, match="a forked process, such as a DataLoader worker"):
        next(iter(loader))
    dist.barrier()


@pytest.mark.cpu("forks its own ranks")
@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_rank_is_noticed_by_the_timeout(job, frozen):
    def run():
        _, model = job.pair()
        os.environ["DS_PEFT_PATCH_TIMEOUT"] = "1"
        (job.folder / str(job.rank)).write_text(str(os.getpid()))
        dist.barrier()
        if job.rank == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
            return
        peer = psutil.Process(int((job.folder / str(frozen)).read_text()))
        while peer.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        with pytest.raises(PeerError, match=f"rank {frozen} died or exited, or is frozen.*DS_PEFT_PATCH_TIMEOUT"):
            ds_peft_patch.full_state_dict(model)
        peer.resume()

    outcome = launcher.run_forked(run, 2, timeout=40)
    assert outcome.ok, outcome.report()


@pytest.mark.cpu("forks its own ranks")
@pytest.mark.parametrize("operation", ["gather", "merge", "save"])
@pytest.mark.parametrize(("ranks", "victim"), [(2, 0), (3, 2)])
def test_rank_killed_midway(job, operation, ranks, victim):
    def run():
        _, model, _ = job.configure(zero={"stage3_max_reuse_distance": 0}).trained()
        model.save_pretrained(job.folder / "adapter")
        (job.folder / f"before{job.rank}").write_bytes((job.folder / "adapter/adapter_model.safetensors").read_bytes())
        dist.barrier()
        if job.rank == victim:
            mock.patch.object(transfer.Gather, "start", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(PeerError, match=rf"rank {victim} died or exited.* \(test_faults.py:\d+\)"):
            {
                "gather": lambda: ds_peft_patch.full_state_dict(model),
                "merge": model.merge_and_unload,
                "save": lambda: model.save_pretrained(job.folder / "adapter"),
            }[operation]()

    outcome = launcher.run_forked(run, ranks, timeout=60, grace=20)
    assert [r.status for r in outcome.ranks] == ["died" if r == victim else "ok" for r in range(ranks)], (
        outcome.report()
    )
    assert (job.folder / "adapter/adapter_model.safetensors").read_bytes() == (job.folder / "before0").read_bytes()
    assert saved(job.folder / "adapter")


@pytest.mark.zero3(world_size=2)
def test_lone_call_after_a_late_import_gives_up(job, monkeypatch):
    with ds_peft_patch.disabled():
        _, model = job.pair()
    monkeypatch.setenv("DS_PEFT_PATCH_TIMEOUT", "0.5")
    if job.rank == 0:
        with (
            pytest.warns(ds_peft_patch.PatchWarning, match="0.25 s for rank 1"),
            pytest.raises(RankMismatchError, match=r"0.5 s for rank 1.\nImport ds_peft_patch on every rank"),
        ):
            model(tiny.ids())
    dist.barrier()


@pytest.mark.zero3(world_size=2)
def test_rank_that_is_slow_to_connect_is_waited_for(job):
    with ds_peft_patch.disabled():
        plain, model = job.pair()
    warned = job.folder / "warned"
    if job.rank == 1:
        await_file(warned)
    with (
        mock.patch.object(rendezvous, "_SUSPICION", 0.1),
        mock.patch.object(rendezvous, "warn_once", warned.write_text),
    ):
        job.same(model(tiny.ids()).logits, plain(tiny.ids()).logits)


@pytest.mark.zero3(world_size=2)
def test_without_a_side_channel_the_job_runs_as_without_the_plugin(job, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(ds_peft_patch.PatchWarning) as warned:
        patch.setenv("GLOO_SOCKET_IFNAME", "absent" if job.rank else "lo")
        plain, model = (tiny.lora(model) for model in job.pair())
    (text,) = [str(warning.message) for warning in warned if warning.category is ds_peft_patch.PatchWarning]
    assert "rank 1 could not listen: GLOO_SOCKET_IFNAME names absent" in text
    assert ds_peft_patch.status()["lockstep"].state == "failed"
    job.train_plain(plain)
    job.train(job.engine(model))
    if job.rank == 0:  # Without the plugin, these need no other rank.
        model.save_pretrained(job.folder / "adapter")
        assert not next(model.parameters()).norm()
    job.same_weights(model.merge_and_unload(), plain.merge_and_unload())
