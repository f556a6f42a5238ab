"""Each gives one clear line, and the run then goes on to the weights of an unbroken one."""

from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file

from faults import cut_short, make_read_only, no_room_for
from runkit import Checkpoints, RunFolder

RESUME = ("--load", "run", "--num-steps", 600)
LAST = Path("run/checkpoints/step-000400/actor.safetensors")


@pytest.fixture
def stopped(cli, copy_of_run):
    """`stopped(*words)` gives the exit code and the last line. The run has checkpoints of steps 200 and 400."""
    copy_of_run("run")

    def attempt(*words):
        code, _, log = cli(*words)
        assert Checkpoints("run").steps() == [200, 400]
        return code, log.splitlines()[-1]

    yield attempt
    assert cli(*RESUME)[0] == 0
    copy_of_run("unbroken", "--num-steps", 600)
    ours, theirs = (load_file(f"{run}/checkpoints/step-000600/actor.safetensors") for run in ("run", "unbroken"))
    assert all((ours[name] == array).all() for name, array in theirs.items() if name.startswith("trained"))


def test_faults_a_full_disk(stopped):
    with no_room_for(LAST):
        code, line = stopped(*RESUME)
    assert (code, "actor.safetensors" in line, "make room" in line) == (1, True, True)


def test_faults_a_folder_that_is_read_only_or_in_use(stopped, monkeypatch):
    with RunFolder(Path("run")):
        code, line = stopped(*RESUME)
    assert (code, "in use by another run" in line) == (2, True)
    with monkeypatch.context() as patch:
        make_read_only("run", patch)
        code, line = stopped(*RESUME)
    assert (code, "run is read-only" in line) == (2, True)


def test_faults_a_truncated_checkpoint(stopped):
    cut_short(LAST)
    code, line = stopped(*RESUME)
    assert (code, f"{LAST} is truncated" in line, "from step 200, move" in line) == (2, True, True)
    LAST.parent.rename("damaged")


def test_faults_running_out_of_memory(stopped, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gsp_agents.Actor.learn", lambda _: torch.empty(2**60, dtype=torch.uint8))
        code, line = stopped(*RESUME)
    assert (code, "Out of memory. Lower --mem-size" in line) == (1, True)
