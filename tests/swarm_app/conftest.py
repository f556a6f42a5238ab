import functools
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from swarm_app.cli import main

# The quickstart, cut down to a second. Its schedules are set, so that a longer run begins as a shorter one does.
QUICK = {
    "--num-steps": 400,
    "--num-worlds": 4,
    "--max-ticks": 150,
    "--warmup": 40,
    "--batch-size": 16,
    "--mem-size": 1000,
    "--lr-decay-steps": 400_000,
    "--eps-dec": 5e-5,
    "--log-interval": 100,
    "--eval-interval": 200,
    "--eval-episodes": 3,
    "--device": "cpu",
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def quick():
    return [str(word) for pair in QUICK.items() for word in pair]


@pytest.fixture(scope="session")
def copy_of_run(quick, tmp_path_factory):
    """`copy_of_run(name, *flags)` puts a finished quick run in that folder. Each set of flags is trained only once."""

    @functools.cache
    def trained(*flags):
        folder = tmp_path_factory.mktemp("finished") / "run"
        assert main([*quick, *flags, "--save", str(folder)]) == 0
        return folder

    return lambda name, *flags: shutil.copytree(trained(*map(str, flags)), name)


@pytest.fixture
def cli(capsys):
    """`cli(*words)` gives the exit code, stdout and stderr."""

    def run(*words):
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def ports():
    """Three that the trainer can bind, held so that no other process is given them."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(3)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]


@pytest.fixture
def spawn():
    """`spawn(*words)` starts a process that ends with the test."""
    with ExitStack() as stack:

        def start(*words):
            process = subprocess.Popen(
                list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
