"""Runs a real launcher on loopback, with a time limit."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil


def launch(command, variables, seconds, folder=None):
    """Returns the output and the exit status. `{port}` in the command or in a variable stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {name: value.replace("{port}", port) for name, value in variables.items()}
    words = [word.replace("{port}", port) for word in command]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, env=env, cwd=folder, **options) as process:
        try:
            return process.communicate(timeout=seconds)[0], process.returncode
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            raise
