"""Each fault gives a one-line error, and the resumed run reaches the weights of an uninterrupted one."""

from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, checkpoint_file, weights
from faults import cut_short, make_read_only, no_room_for
from runkit import Checkpoints, RunFolder

POISON = """
from dataclasses import replace
from relax_core import get_algorithm, register_algorithm

grpo = get_algorithm("grpo")

def loss(*arguments):
    result = grpo.loss(*arguments)
    return replace(result, loss=result.loss * float("nan"))

register_algorithm("poison", replace(grpo, loss=loss))
"""


@pytest.fixture
def stopped(job):
    """A run with checkpoints of steps 1 and 2."""
    job.run("--save run --save-interval 1")
    yield job
    job.load("run --num-rollout 3")
    job.run("--save unbroken --num-rollout 3")
    assert weights("run") == weights("unbroken")


def assert_failed(outcome, *causes):
    assert outcome.code == 1, outcome.log
    assert [cause for cause in causes if cause not in outcome.log.splitlines()[-1]] == []
    assert Checkpoints("run").steps() == [1, 2]


def test_faults_a_full_disk(stopped):
    with no_room_for(checkpoint_file("run", name="optimizer.safetensors")):
        outcome = stopped.command("--load run --num-rollout 3")
    assert_failed(outcome, "safetensors", "make room")
    assert not list(Path("run/checkpoints").glob(".*"))


def test_faults_a_read_only_folder(stopped, monkeypatch):
    with monkeypatch.context() as patch:
        make_read_only("run", patch)
        assert_refused(stopped.command("--load run --num-rollout 3"), "run is read-only", "--save")
        assert_refused(stopped.attempt("--save run/inner"), "run is read-only")
        assert_refused(stopped.attempt("--save-hf run/model"), "run is read-only", "--save-hf")
        stopped.load("run --num-rollout 3 --save elsewhere")


def test_faults_a_truncated_checkpoint(stopped):
    cut_short(file := checkpoint_file("run"))
    assert_refused(stopped.command("--load run --num-rollout 3"), f"{file} is truncated", "from step 1, move")
    file.parent.rename("damaged")


def test_faults_two_runs_given_one_folder(stopped):
    with RunFolder(Path("run")):
        assert_refused(stopped.command("--load run --num-rollout 3"), "in use by another run")
        assert_refused(stopped.attempt("--save run --overwrite"), "in use by another run")


def test_faults_a_loss_that_is_not_finite(stopped):
    Path("poison.py").write_text(POISON)
    outcome = stopped.command("--load run --num-rollout 3 --plugins poison.py --advantage-estimator poison")
    assert_failed(outcome, "finite")
    stopped.load("run --num-rollout 3 --advantage-estimator grpo")
