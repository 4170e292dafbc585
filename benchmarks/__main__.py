"""Runs each job the plugin's way and the hand-written way, in turn, on ranks that it starts or under torchrun."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import ds_peft_patch
import ds_peft_patch_launcher as launcher
from ds_peft_patch.fixes.gather_wait import gather_completely
from ds_peft_patch.wrapping import as_wrapper, wrapped

UNDER_LAUNCHER = "RANK" in os.environ
launcher.prepare(gpus=UNDER_LAUNCHER or "--gpu" in sys.argv)

import deepspeed  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from benchmarks import jobs, measure, report, steps, tensor_jobs  # noqa: E402
from ds_peft_patch.step.engine import all_engines  # noqa: E402

_GROUPS = [jobs.lookup, jobs.adapter, jobs.frozen, jobs.save, tensor_jobs.tensors, tensor_jobs.interception]
GROUPS = {group.__name__: group for group in [*_GROUPS, jobs.idle]}
_RACES = [steps.fits, steps.variants, steps.generate, steps.lockstep, steps.media]
RACES = {"step": steps.lora} | {race.__name__: race for race in _RACES}
_TIMEOUT = 7200  # seconds
_WARM_UP = 3  # steps until DeepSpeed has recorded the order of modules, and prefetches


@contextlib.contextmanager
def without_plugin() -> Iterator[None]:
    """But for one repair, without which DeepSpeed 0.16 gathers garbage on gloo. It does nothing on later versions."""
    repair = as_wrapper(gather_completely, deepspeed.zero.Init._allgather_params_coalesced)
    with ds_peft_patch.disabled(), wrapped(deepspeed.zero.Init, "_allgather_params_coalesced", repair):
        yield


def compare(job: jobs.Job, repeats: int, tolerance: float) -> dict[str, Any]:
    def run(way: str, how: Any) -> Any:
        job.reset()
        with without_plugin() if way == "recipe" else contextlib.nullcontext():
            return how(getattr(job, way))

    ways = ["plugin", "recipe"]
    results = [run(way, lambda call: job.result(call())) for way in ways]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_device=False)
    del results
    times: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(repeats * job.repeats or 1):
        for way in ways[:: -1 if turn % 2 else 1]:
            times[way].append(run(way, measure.seconds))
    row: dict[str, Any] = {"job": job.name, "against": job.against}
    for way in ways:
        row[way] = _spread(times[way]) | run(way, measure.costs)
    row["floor"] = job.floor and statistics.median(measure.seconds(job.floor) for _ in range(repeats or 1))
    return row | {"speedup": _speedup(*times.values())}


def race(job: steps.Race, repeats: int, tolerance: float) -> dict[str, Any]:
    def for_each(action: Callable[[str], Any]) -> dict[str, Any]:
        results = {name: action(name) for name, runner in job.runners.items() if runner.with_plugin}
        with without_plugin():
            return results | {name: action(name) for name in job.runners if name not in results}

    def settled(how: Callable[[steps.Step], Any], name: str) -> Any:
        if job.runners[name].with_plugin:
            started[name]()  # Turning the plugin off for the peers has dropped what it keeps between steps.
        return how(started[name])

    started = for_each(lambda name: job.runners[name].start())
    for result in (results := for_each(lambda name: [started[name]() for _ in range(_WARM_UP)])).values():
        torch.testing.assert_close(result, results["plugin"], atol=tolerance, rtol=tolerance)
    turns = [for_each(functools.partial(settled, measure.seconds)) for _ in range(repeats or 1)]
    times = {name: [turn[name] for turn in turns] for name in job.runners}
    ways = {
        name: _spread(times[name]) | costs | {"speedup": _speedup(times["plugin"], times[name])}
        for name, costs in for_each(functools.partial(settled, measure.costs)).items()
    }
    started.clear()
    for engine in all_engines():  # DeepSpeed never lets go of one, and it would keep its claim on the budget.
        engine.offload.destroy()
    return {"job": job.name, "share": job.share, "ways": ways}


def _spread(times: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(times * 2, n=4, method="inclusive")
    return {"median": median, "quartiles": [low, high], "runs": len(times)}


def _speedup(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(other / own for own, other in zip(ours, theirs, strict=True))


def run_rank(options: argparse.Namespace, progress: TextIO) -> dict[str, list[dict[str, Any]]]:
    bench = jobs.Bench(options.size, getattr(torch, options.dtype), options.lora_rank, options.width, options.layers)
    exact = options.dtype == "float32"

    def run(groups: dict[str, Any], how: Callable[..., dict[str, Any]], tolerance: float) -> Iterator[dict[str, Any]]:
        for name in [name for name in groups if name in options.jobs]:
            for job in groups[name](bench):
                if dist.get_rank() == 0:
                    print(f"{job.name}...", file=progress, flush=True)
                yield how(job, options.repeats, tolerance)
            job = None
            gc.collect()

    rows = list(run(GROUPS, compare, 1e-5 if exact else 1e-2))
    return {"rows": rows, "steps": list(run(RACES, race, 1e-4 if exact else 3e-2))}


def start_ranks(options: argparse.Namespace) -> launcher.Outcome:
    if options.gpu:
        return launcher.run_spawned([sys.executable, "-m", "benchmarks", *sys.argv[1:]], {}, options.ranks, _TIMEOUT)
    with os.fdopen(os.dup(2), "w") as progress:  # The ranks' own output goes to files.
        return launcher.run_forked(functools.partial(run_rank, options, progress), options.ranks, _TIMEOUT)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--size", choices=jobs.SIZES, default="134M")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--width", type=int, default=256, help="hidden size for training steps; a multiple of 64")
    parser.add_argument("--layers", type=int, default=32, help="for training steps")
    parser.add_argument("--ranks", type=int, default=2, help="ignored under torchrun")
    parser.add_argument("--gpu", action="store_true", help="start the ranks on GPUs, which they share if need be")
    parser.add_argument("--repeats", type=int, default=7, help="noisy jobs run up to 5 times as often; 0: each once")
    parser.add_argument("--jobs", nargs="+", choices=[*GROUPS, *RACES], default=[*GROUPS, *RACES])
    parser.add_argument("--json", type=Path, help="write the results, with versions and hardware")
    parser.add_argument("--chart", type=Path, help="write a chart, such as chart.svg")
    parser.add_argument("--plot", type=Path, help="write a plot of the job `fits`, such as fits.svg")
    options = parser.parse_args()
    if options.gpu and deepspeed.get_accelerator().device_name() == "cpu":
        parser.error("--gpu needs a GPU. DeepSpeed finds none, or DS_ACCELERATOR is cpu.")
    if launcher.is_spawned_rank():
        launcher.serve_as_rank(functools.partial(run_rank, options, sys.stderr))
    elif UNDER_LAUNCHER:
        deepspeed.init_distributed("gloo" if deepspeed.get_accelerator().device_name() == "cpu" else None)
        deepspeed.get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
        options.ranks, rows = dist.get_world_size(), run_rank(options, sys.stderr)
        if dist.get_rank():
            return
    else:
        outcome = start_ranks(options)
        if not outcome.ok:
            raise SystemExit(outcome.report())
        rows = outcome.ranks[0].value
    settings = {name: getattr(options, name) for name in ("size", "dtype", "lora_rank", "width", "layers", "ranks")}
    results = {"settings": settings, **report.environment(), **rows}
    print(report.table(rows["rows"]), report.steps_table(rows["steps"]), sep="\n\n")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if options.chart:
        report.chart(results, options.chart)
    if options.plot:
        report.plot(results, options.plot)


main()
