"""A loop shaped like the apps', in a process whose output goes away."""

import os
import signal
import subprocess
import sys

import pytest

LOOP = """
import logging, pathlib, sys, time
from runkit import Progress, StopSignal, run_main

def body():
    logging.getLogger("runkit").info("the plan")
    with StopSignal(owns_process=True) as stop, Progress(total := int(sys.argv[1])) as progress:
        step = 0
        while step < total and not stop.requested:
            time.sleep(0.01)
            progress.update(step := step + 1, {})
            print("a reward's own line")
        pathlib.Path("saved").write_text(str(step))
    logging.getLogger("runkit").info("the report")
    sys.stdout.write("the result")
    return stop.exit_code

sys.exit(run_main(body))
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHON", sys.executable)
    (tmp_path / "loop.py").write_text(LOOP)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("100000 2>&1 | head -n 1", 128 + signal.SIGPIPE),
        ("3 >&- 2>&-", 0),
        ("3 2>/dev/full", 0),
        ("3 >/dev/full", 1),
    ],
)
def test_streams_that_fail_cost_no_save(tmp_path, command, code):
    shell = ["bash", "-o", "pipefail", "-c", f'env -u PYTHONUNBUFFERED "$PYTHON" loop.py {command}']
    done = subprocess.run(shell, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    assert int((tmp_path / "saved").read_text()) in ([3] if code < 2 else range(1, 1000))


def test_streams_ctrl_c_under_tee_saves(tmp_path):
    with subprocess.Popen(
        [sys.executable, "loop.py", "100000"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        while b"step" not in process.stdout.readline():
            assert process.poll() is None
        os.kill(process.pid, signal.SIGINT)
        process.stdout.close()  # The same Ctrl-C ends tee.
    assert (process.returncode, (tmp_path / "saved").exists()) == (130, True)
