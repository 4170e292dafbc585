import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

pytestmark = pytest.mark.versions


@pytest.mark.skipif(not tiny.OLD_STACK, reason="PEFT 0.4 needs transformers 4")
def test_hand_written_save_works_on_the_peft_that_video_llava_pins(tmp_path):
    command = [sys.executable, Path(__file__).with_name("pinned_peft.py"), tmp_path]
    env = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "unsupported"))}  # where `make venv` puts it
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    (warning,) = [line for line in run.stdout.splitlines() if line.startswith("WARNED")]
    assert "peft 0.4.0 is older than 0.14" in warning
    for status in ("peft_save skipped", "trainer_save skipped", "lockstep applied", "embedding_forward applied"):
        assert f"STATUS {status}" in run.stdout
