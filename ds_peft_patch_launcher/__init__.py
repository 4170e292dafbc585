"""Runs a function on real ranks, with a time limit, and leaves no process behind. Needs no pytest.

It is a package of its own, as both the demo and the pytest plugin use it, and importing ds_peft_patch activates that.

Ranks are forked, so the libraries are imported once and a run costs about a second. A process that has touched a GPU
cannot fork, so there each rank is a fresh process that ends up in `serve_as_rank`.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypedDict

_SEAT = "DS_PEFT_PATCH_TEST_SEAT"
_GRACE = 1.0  # seconds in which other ranks may fail too, so that a cause is not hidden by its effect
_PR_SET_PDEATHSIG = 1


class _Seat(TypedDict):
    """A rank's place in a run."""

    rank: int
    size: int
    folder: str
    port: int
    listener: int  # the descriptor of the socket for the store


@dataclass
class RankResult:
    rank: int
    status: str  # "ok", "raised", "died", or "stopped" if it was still running
    value: Any = None  # what the function returned, through JSON
    error: str = ""  # the exception's class name
    message: str = ""
    details: str = ""  # the traceback, or the stack at which it was stopped
    output: str = ""
    ended: float = float("inf")


@dataclass
class Outcome:
    ranks: list[RankResult]
    timed_out: bool

    @property
    def ok(self) -> bool:
        return all(result.status == "ok" for result in self.ranks)

    @property
    def failures(self) -> list[RankResult]:
        """The likeliest cause first."""
        order = ["died", "raised", "stopped"]
        failed = [result for result in self.ranks if result.status != "ok"]
        return sorted(failed, key=lambda result: (order.index(result.status), result.ended))

    def report(self) -> str:
        return "\n".join(
            f"--- rank {r.rank} {r.status} {r.message.partition(chr(10))[0]}\n{r.details}" for r in self.failures
        )


def prepare(gpus: bool = False) -> None:
    """Call before DeepSpeed is imported."""
    if not gpus:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if os.access(sys.prefix, os.W_OK):  # DeepSpeed versions must not share compiled ops.
        os.environ.setdefault("TORCH_EXTENSIONS_DIR", f"{sys.prefix}/torch_extensions")
    tools = str(Path(sys.executable).parent)
    if tools not in os.environ.get("PATH", "").split(os.pathsep):  # DeepSpeed compiles with the venv's ninja.
        os.environ["PATH"] = tools + os.pathsep + os.environ.get("PATH", "")
    import deepspeed

    # ZeRO-3 never uses this CPU op, which takes 45 s to compile and leaks 66 MB of shared memory a rank.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    with contextlib.suppress(ImportError):  # Every engine imports this, and with it torch's compiler: 1.4 s a rank.
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def run_forked(function: Callable[[], object], world_size: int, timeout: float, grace: float = _GRACE) -> Outcome:
    """Run `function` on CPU ranks that are forked from this process."""
    prepare()

    def start(seat: _Seat) -> int:
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            gc.freeze()  # DeepSpeed collects often, and each time would copy all of the parent's pages.
            _run_rank(function, seat)
        finally:
            os._exit(1)

    return _supervise(start, world_size, timeout, grace)


def run_spawned(command: Sequence[str], env: Mapping[str, str], world_size: int, timeout: float) -> Outcome:
    """Run `command`, which must call `serve_as_rank`, once for each rank."""
    processes = []

    def start(seat: _Seat) -> int:
        with open(Path(seat["folder"], f"log.{seat['rank']}"), "ab") as log:
            process = subprocess.Popen(
                command,
                env={**os.environ, **env, **_launcher_variables(seat), _SEAT: json.dumps(seat)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[seat["listener"]],
                start_new_session=True,
            )
        processes.append(process)
        return process.pid

    try:
        return _supervise(start, world_size, timeout, _GRACE)
    finally:
        for process in processes:
            process.wait()


def is_spawned_rank() -> bool:
    return _SEAT in os.environ


def serve_as_rank(function: Callable[[], object]) -> NoReturn:
    _run_rank(function, json.loads(os.environ.pop(_SEAT)))


def variables_for_gpu(rank: int, size: int, devices: int) -> dict[str, str]:
    """NCCL refuses two ranks on one device of one host. So ranks that share a device pass for hosts of their own."""
    if size <= devices:
        return {"LOCAL_RANK": str(rank)}
    off = dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"], "1")
    return {"LOCAL_RANK": str(rank % devices), "NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", **off}


def _launcher_variables(seat: _Seat) -> dict[str, str]:
    rank, size = str(seat["rank"]), str(seat["size"])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], size),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(seat["port"]),
        "OMP_NUM_THREADS": "1",
    }


def _join_group(seat: _Seat) -> None:
    import deepspeed
    import torch
    import torch.distributed as dist

    os.environ.update(_launcher_variables(seat))
    torch.set_num_threads(1)  # An OpenMP pool does not survive a fork.
    rank, size, accelerator = seat["rank"], seat["size"], deepspeed.get_accelerator()
    on_cpu = accelerator.device_name() == "cpu"
    backend = "gloo" if on_cpu else accelerator.communication_backend_name()
    if not on_cpu:
        os.environ.update(variables_for_gpu(rank, size, accelerator.device_count()))
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    if rank:
        os.close(seat["listener"])
    # The parent's socket: it listens on loopback only, and no other process can take its port meanwhile.
    # Older releases of torch cannot give one to libuv.
    listener = {} if rank else {"master_listen_fd": seat["listener"]}
    store = dist.TCPStore("127.0.0.1", seat["port"], size, is_master=not rank, use_libuv=False, **listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    deepspeed.init_distributed(backend)


def _run_rank(function: Callable[[], object], seat: _Seat) -> NoReturn:
    folder, rank = Path(seat["folder"]), seat["rank"]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # With few cores, gloo's network thread preempts the thread that holds its lock, and then spins on that lock.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    log = os.open(folder / f"log.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    stack = os.open(folder / f"stack.{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    faulthandler.register(signal.SIGQUIT, os.open(folder / f"main.{rank}", os.O_WRONLY | os.O_CREAT), all_threads=False)
    try:
        _join_group(seat)
        result = {"status": "ok", "value": function()}
    except BaseException as error:
        details = "".join(traceback.format_exception(error))
        result = {"status": "raised", "error": type(error).__name__, "message": str(error), "details": details}
    (folder / f"draft.{rank}").write_text(json.dumps({**result, "ended": time.time()}, default=repr))
    os.replace(folder / f"draft.{rank}", folder / f"result.{rank}")
    if (plugin := sys.modules.get("ds_peft_patch.core")) and plugin.Core.current:
        plugin.Core.current.peers.close(stay=True)  # As at a script's end, the others learn that it has finished.
    while True:  # Until it is killed: the others may still need this rank's shards, or its store.
        time.sleep(60)


def _supervise(start: Callable[[_Seat], int], world_size: int, timeout: float, grace: float) -> Outcome:
    pids: list[int] = []
    with tempfile.TemporaryDirectory(prefix="zero3-") as name:
        folder = Path(name)
        try:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port, descriptor = listener.getsockname()[1], listener.fileno()
                for rank in range(world_size):
                    pids.append(start(_Seat(rank=rank, size=world_size, folder=name, port=port, listener=descriptor)))
            ended, timed_out = _await_ranks(pids, folder, timeout, grace)
            running = [rank for rank in range(world_size) if rank not in ended]
            for dump in (signal.SIGQUIT, signal.SIGUSR1):
                for rank in running:
                    os.kill(pids[rank], dump)
                time.sleep(0.3 if running else 0)
        finally:
            for pid in pids:
                for kill in (os.killpg, os.kill):  # The group holds whatever the rank has started.
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        results = [ended.get(rank) or RankResult(rank, "stopped") for rank in range(world_size)]
        for result in results:
            result.output = _text(folder / f"log.{result.rank}")
            result.details = result.details or _stacks(folder, result.rank) or result.output[-2000:]
        return Outcome(results, timed_out)


def _await_ranks(pids: list[int], folder: Path, timeout: float, grace: float) -> tuple[dict[int, RankResult], bool]:
    ended: dict[int, RankResult] = {}
    deadline, failed = time.monotonic() + timeout, False
    while len(ended) < len(pids) and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank, pid in enumerate(pids):
            if rank in ended:
                continue
            if text := _text(folder / f"result.{rank}"):
                ended[rank] = RankResult(rank, **json.loads(text))
            elif end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # Unreaped, it keeps its id.
                how = "with exit code" if end.si_code == os.CLD_EXITED else "of signal"
                ended[rank] = RankResult(rank, "died", message=f"{how} {end.si_status}")
        if not failed and any(result.status != "ok" for result in ended.values()):
            deadline, failed = min(deadline, time.monotonic() + grace), True
    return ended, len(ended) < len(pids) and not failed


def _stacks(folder: Path, rank: int) -> str:
    """The dump of all threads ends with the main one, and may crash before that on a thread that is running."""
    stacks = _text(folder / f"stack.{rank}")
    return stacks if f"in {_run_rank.__name__}" in stacks else _text(folder / f"main.{rank}") + stacks


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
