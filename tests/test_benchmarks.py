import json
import subprocess
import sys
from pathlib import Path

from benchmarks import projection


def test_toy_run(tmp_path):
    outputs = ["--json", tmp_path / "results.json", "--chart", tmp_path / "chart.svg", "--plot", tmp_path / "p.svg"]
    command = [sys.executable, "-m", "benchmarks", "--size", "toy", "--repeats", "0", *outputs]
    command += ["--width", "64", "--layers", "2", "--jobs", "lookup", "adapter", "frozen", "save", "tensors"]
    command += ["interception", "idle", "generate", "lockstep", "media", "fits"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    rows = {row["job"]: row for row in results["rows"]}
    assert rows["merge_adapter"]["plugin"]["bytes"] < rows["merge_adapter"]["recipe"]["bytes"]
    races = {race["job"]: race["ways"] for race in results["steps"]}
    assert races["with lockstep off"].keys() == {"plugin", "stock", "leaf modules", "FSDP2", "floor"}
    assert races["100% fits"]["plugin"]["bytes"] < races["100% fits"]["stock"]["bytes"] / 2
    assert "ZeRO-2" in (tmp_path / "p.svg").read_text()
    assert (
        rows["EMA step by lerp_"]["plugin"]["collectives"] == 0 == rows["norm of every weight"]["plugin"]["collectives"]
    )
    assert results["versions"]["deepspeed"]
    assert "merge_adapter" in (tmp_path / "chart.svg").read_text()
    assert "70B" in projection.table(results)
