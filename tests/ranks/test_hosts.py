"""Two hosts, each with its own network, host name and folder, in namespaces that the test makes."""

import ctypes
import datetime
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import deepspeed
import pytest
import tiny
import torch.distributed as dist
from harness import Job, await_file, same, saved
from peft import get_peft_model_state_dict
from torch import nn

import ds_peft_patch
from pytest_ds_peft_patch.plugin import default_config

pytestmark = pytest.mark.cpu("forks its own ranks")
USER, MOUNT, NETWORK, NAME = 0x10000000, 0x20000, 0x40000000, 0x4000000
ADDRESSES, PORT = ["10.77.0.1", "10.77.0.2"], 29500
FORK = multiprocessing.get_context("fork")


def run(command):
    subprocess.run(command.split(), check=True, capture_output=True, env={"PATH": f"{os.defpath}:/usr/sbin:/sbin"})


def libc(function, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def make_network():
    user, group = os.getuid(), os.getgid()
    libc("unshare", USER | MOUNT | NETWORK)
    for file, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", file).write_text(text)
    run("mount -t tmpfs none /run")
    for host in range(2):
        run(f"ip netns add host{host}")
    run("ip link add wire0 netns host0 type veth peer name wire1 netns host1")
    for host, address in enumerate(ADDRESSES):
        run(f"ip -n host{host} address add {address}/24 dev wire{host}")
        for link in ("lo", f"wire{host}"):
            run(f"ip -n host{host} link set {link} up")


def enter(host, folder):
    """As on Debian, the host's own name resolves to loopback."""
    libc("setns", os.open(f"/run/netns/host{host}", os.O_RDONLY), NETWORK)
    libc("unshare", MOUNT | NAME)
    socket.sethostname(f"host{host}")
    (own := folder / f"host{host}").mkdir(exist_ok=True)
    (own / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 host{host}\n{ADDRESSES[1 - host]} host{1 - host}\n")
    run(f"mount --bind {own / 'hosts'} /etc/hosts")
    os.chdir(own)


def in_process(folder, name, function):
    def guarded():
        libc("prctl", 1, 9)  # It dies with its parent.
        try:
            function()
        except BaseException:
            (folder / f"failure of {name}").write_text(traceback.format_exc())
        os._exit(0)

    (process := FORK.Process(target=guarded)).start()
    return process


def host_store(folder):
    """Outside the ranks, as torchrun's agent does, so that it outlives them."""
    enter(0, folder)
    store = dist.TCPStore(ADDRESSES[0], PORT, is_master=True, wait_for_workers=False)
    time.sleep(store.timeout.total_seconds())


def be_rank(rank, attempt, folder, variables, work):
    enter(rank, folder)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(variables, TORCHELASTIC_RESTART_COUNT=str(attempt * rank))  # Only one node has failed.
    tiny.torch.set_num_threads(1)
    master = os.environ["MASTER_ADDR"] = "host0" if rank else variables.get("MASTER_ADDR", "host0")
    store = dist.TCPStore(master, PORT, timeout=datetime.timedelta(seconds=60))
    os.environ["GLOO_SOCKET_IFNAME"] = f"wire{rank}"  # Only for the data group, which stands in for NCCL's.
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2)
    deepspeed.init_distributed("gloo")
    dist.distributed_c10d._get_default_store = lambda: store  # It keeps the keys of earlier attempts.
    del os.environ["GLOO_SOCKET_IFNAME"]
    job = Job(default_config(), folder)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        job.module_pair(lambda: nn.Linear(1, 1))
    os.environ["GLOO_SOCKET_IFNAME"] = f"wire{rank}"
    work(job, [str(warning.message) for warning in warned if warning.category is ds_peft_patch.PatchWarning])
    (folder / f"done {attempt} {rank}").touch()
    await_file(folder / f"done {attempt} {1 - rank}")


def on_two_hosts(folder, work, attempts=1, **variables):
    def cluster():
        try:
            make_network()
        except (OSError, subprocess.CalledProcessError) as error:
            (folder / "refused").write_text(str(error))
            return
        in_process(folder, "the store", lambda: host_store(folder))
        for attempt in range(attempts):
            starts = [lambda r=rank, a=attempt: be_rank(r, a, folder, variables, work) for rank in range(2)]
            ranks = [in_process(folder, f"rank {rank}", start) for rank, start in enumerate(starts)]
            while any(rank.is_alive() for rank in ranks) and not any(folder.glob("failure*")):
                time.sleep(0.05)

    if sys.platform != "linux":
        pytest.skip("needs Linux's namespaces")
    (process := in_process(folder, "the cluster", cluster)).join(90)
    process.kill()
    if (folder / "refused").exists():
        pytest.skip(f"namespaces are not allowed here: {(folder / 'refused').read_text()}")
    assert not (failures := [f"{path.name}\n{path.read_text()}" for path in folder.glob("failure*")]), failures[0]
    assert len(list(folder.glob("done*"))) == 2 * attempts


def train(job):
    plain, model = (tiny.lora(model) for model in job.module_pair(tiny.llama))
    job.train_plain(plain)
    job.train(job.engine(model))
    return plain, model


def train_and_save(job, warned):
    assert not warned
    plain, model = train(job)
    model.save_pretrained("both")
    if job.rank == 1:
        model.save_pretrained("alone")
    dist.barrier()
    for name in ("both", "alone")[: 1 + job.rank]:
        same(saved(Path(name)), get_peft_model_state_dict(plain))


@pytest.mark.parametrize("variables", [{}, {"NCCL_SOCKET_IFNAME": "absent,wire"}], ids=["no setting", "NCCL's"])
def test_hosts_whose_names_resolve_to_loopback(tmp_path, variables):
    on_two_hosts(tmp_path, train_and_save, **variables)


def test_first_host_knows_the_master_as_localhost(tmp_path):
    on_two_hosts(tmp_path, train_and_save, MASTER_ADDR="localhost")


def test_restart_that_only_one_node_has_counted(tmp_path):
    on_two_hosts(tmp_path, train_and_save, attempts=2)


def test_job_goes_on_if_the_side_channel_cannot_connect(tmp_path):
    def work(job, warned):
        assert len(warned) == 1
        assert "cannot connect" in warned[0]
        job.same_weights(*reversed(train(job)))

    on_two_hosts(tmp_path, work, NCCL_SOCKET_IFNAME="lo")


def test_cut_link_is_an_error_on_both_sides(tmp_path):
    def work(job, _):
        _, model = train(job)
        dist.barrier()
        (job.folder / f"ready{job.rank}").touch()
        if job.rank == 0:
            await_file(job.folder / "ready1")
            run("ip link set wire0 down")
            (job.folder / "cut").touch()
        await_file(job.folder / "cut")
        os.environ["DS_PEFT_PATCH_TIMEOUT"] = "1"
        with pytest.raises(ds_peft_patch.PeerError, match=f"rank {1 - job.rank} died or .* cut off"):
            model.save_pretrained("adapter")

    on_two_hosts(tmp_path, work)
