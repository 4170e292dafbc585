import json
import subprocess
import sys
from pathlib import Path

from benchmarks import projection


def test_toy_run(tmp_path):
    outputs = ["--json", tmp_path / "results.json", "--chart", tmp_path / "chart.svg"]
    command = [sys.executable, "-m", "benchmarks", "--size", "toy", "--repeats", "0", *outputs]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    rows = {row["job"]: row for row in results["rows"]}
    assert rows["merge_adapter"]["plugin"]["bytes"] < rows["merge_adapter"]["recipe"]["bytes"]
    assert rows["training step"]["plugin"]["exchanges"] >= 3  # A late rank adds some.
    assert (
        rows["EMA step by lerp_"]["plugin"]["collectives"] == 0 == rows["norm of every weight"]["plugin"]["collectives"]
    )
    assert results["versions"]["deepspeed"]
    assert "merge_adapter" in (tmp_path / "chart.svg").read_text()
    assert "70B" in projection.table(results)
