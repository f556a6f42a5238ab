"""Servers made with the real OpenEnv, verifiers and MCP packages, on loopback."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
SERVED = ROOT / "tests/environments/served"
_NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "HF_HUB_OFFLINE": "1"}


def python_with(library):
    if not (python := ROOT / ".tools" / library / "bin/python").exists():
        pytest.skip(f"needs {library}: run `make environments`")
    return str(python)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(python, script, port=None, folder=None):
    """The process, once it listens, with its `port` and `url`."""
    port = port or free_port()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | _NO_TELEMETRY
    with subprocess.Popen([python, script, str(port)], env=variables, cwd=folder) as process:
        try:
            wait_until(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None
            process.port, process.url = port, f"http://127.0.0.1:{port}"
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
