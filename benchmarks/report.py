"""Results as a table, as facts about the machine, and as a chart."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any

import cpuinfo
import psutil
import torch

from ds_peft_patch import __version__, versions


def environment() -> dict[str, Any]:
    hardware = {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
    packages = {package: versions.installed(package) for package in versions.TESTED}
    return {
        "versions": {"python": platform.python_version(), "ds_peft_patch": __version__, **packages},
        "hardware": hardware,
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else "0"


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def table(rows: list[dict[str, Any]]) -> str:
    """Paired figures are the plugin's, then the recipe's."""

    def timing(way: dict[str, Any]) -> str:
        return f"{figure(way['median'] * 1e3)} ({'-'.join(figure(q * 1e3) for q in way['quartiles'])})"

    def pair(row: dict[str, Any], name: str, unit: float = 1) -> str:
        return " / ".join(figure(row[way][name] / unit) for way in ("plugin", "recipe"))

    header = ["job", "against", "plugin, ms", "recipe, ms", "speed-up", "floor, ms"]
    header += ["collectives", "exchanges", "MB received", "extra MB"]
    lines = [
        [
            *(row["job"], row["against"], timing(row["plugin"]), timing(row["recipe"]), f"{row['speedup']:.2f}x"),
            figure(row["floor"] * 1e3) if row["floor"] else "",
            *(pair(row, "collectives"), figure(row["plugin"]["exchanges"])),
            *(pair(row, "bytes", 1e6), pair(row, "memory", 1e6)),
        ]
        for row in rows
    ]
    return markdown(header, lines)


def steps_table(races: list[dict[str, Any]]) -> str:
    """For each peer its time, and how many times as fast the plugin is. Pairs are the plugin's, then stock's."""
    peers = list(dict.fromkeys(name for race in races for name in race["ways"] if name != "plugin"))
    lines = []
    for race in races:
        ways, ours = race["ways"], race["ways"]["plugin"]
        times = [f"{figure(ways[n]['median'] * 1e3)}, {ways[n]['speedup']:.2f}x" if n in ways else "" for n in peers]
        pairs = [
            " / ".join(figure(ways[name][cost] / unit) for name in ("plugin", "stock"))
            for cost, unit in (("collectives", 1), ("bytes", 1e6), ("memory", 1e6))
        ]
        lines.append([race["job"], figure(ours["median"] * 1e3), *times, figure(ours["exchanges"]), *pairs])
    costs = ["exchanges", "collectives", "MB received", "extra MB"]
    return markdown(["job", "plugin, ms", *peers, *costs], lines)


def chart(results: dict[str, Any], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    steps = [
        {
            "job": race["job"],
            "against": "stock ZeRO-3",
            "plugin": race["ways"]["plugin"],
            "recipe": race["ways"]["stock"],
        }
        for race in results["steps"]
        if race["share"] in (None, 1.25)
    ]
    rows = [*steps, *(row for row in results["rows"] if row["floor"])][::-1]
    drawing = Figure(figsize=(8, 0.55 * len(rows) + 1.2), layout="constrained")
    axes = drawing.subplots()
    for way, label, shift, colour in (
        ("recipe", "without it", -0.2, "#b0b4bb"),
        ("plugin", "with the plugin", 0.2, "#1f6feb"),
    ):
        times = [row[way]["median"] * 1e3 for row in rows]
        bars = axes.barh([index + shift for index in range(len(rows))], times, 0.4, color=colour, label=label)
        axes.bar_label(bars, map(figure, times), padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row['job']}\nvs {row['against']}" for row in rows], fontsize=8)
    title = "{dtype}, {ranks} ranks".format(**results["settings"])
    axes.set(
        xscale="log",
        xlabel="median ms (log scale)",
        title=f"{title}, {'GPU' if results['hardware']['gpus'] else 'CPU'}",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    axes.legend(frameon=False, reverse=True)
    with mpl.rc_context({"svg.fonttype": "none"}):
        drawing.savefig(path)


def plot(results: dict[str, Any], path: Path) -> None:
    """A step's time against the share of the model that fits."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    races = [race for race in results["steps"] if race["share"]]
    drawing = Figure(figsize=(6.5, 4), layout="constrained")
    axes = drawing.subplots()
    for name in races[0]["ways"] if races else ():
        times = [race["ways"][name]["median"] * 1e3 for race in races]
        axes.plot(
            [100 * race["share"] for race in races], times, ".-", label=name, linewidth=3 if name == "plugin" else 1
        )
    device = "GPU" if results["hardware"]["gpus"] else "CPU"
    axes.set(xlabel="% of the model that fits into stage3_max_live_parameters", ylabel="median ms", ylim=(0, None))
    axes.set_title("A LoRA step: {dtype}, {ranks} ranks, ".format(**results["settings"]) + device)
    axes.spines[["top", "right"]].set_visible(False)
    drawing.legend(frameon=False, loc="outside right center")
    with mpl.rc_context({"svg.fonttype": "none"}):
        drawing.savefig(path)
