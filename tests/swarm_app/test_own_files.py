"""A run or a sweep changes only what it wrote, and only once every check has passed."""

import shutil
from pathlib import Path

import pytest

from folder_contents import everything_in, flip_last_byte, put_own_files
from runkit import Checkpoints, UsageError, read_metrics

RESUME = ("--load", "run", "--num-steps", 300)


@pytest.fixture
def short(quick):
    return [*quick, "--num-steps", 200, "--eval-interval", 100, "--eval-episodes", 1, "--max-ticks", 40]


@pytest.fixture
def assert_refused_unchanged(cli):
    def check(flags, cause):
        before = everything_in(".")
        for dry_run in (["--dry-run"], []):
            code, _, errors = cli(*flags, *dry_run)
            assert (code, cause in errors) == (2, True), errors
        assert everything_in(".") == before

    return check


@pytest.mark.parametrize(
    ("name", "flags"),
    [("config.yaml", []), ("summary.csv", ["--seeds", 1]), ("logs/seed-1.log", ["--seeds", 1])],
)
def test_own_files_a_users_folder_is_no_run(short, assert_refused_unchanged, name, flags):
    put_own_files("proj", name)
    assert_refused_unchanged([*short, *flags, "--load", "proj", "--save", "proj", "--overwrite"], name)


def test_own_files_a_resume_checks_everything_before_it_writes(cli, short, assert_refused_unchanged, monkeypatch):
    def no_login(*_):
        raise UsageError("use_wandb: no login")

    assert cli(*short, "--save", "run")[0] == 0
    before = everything_in("run")
    monkeypatch.setattr("swarm_app.modes.wandb_log", no_login)
    assert (cli(*RESUME)[0], cli(*short, "--save", "run", "--overwrite")[0], everything_in("run")) == (2, 2, before)
    flip_last_byte("run/checkpoints/step-000200/loop.safetensors")
    assert_refused_unchanged(RESUME, "loop.safetensors is damaged")
    shutil.rmtree("run/checkpoints")
    assert_refused_unchanged(RESUME, "lost the run's checkpoints")


def test_own_files_the_best_step_is_kept_and_moves_to_a_new_folder(cli, short, monkeypatch):
    monkeypatch.setattr(
        "swarm_app.trainer.Trainer._scores", lambda self: {"eval/return": -abs(self._loop.actor.steps - 100.0)}
    )
    assert cli(*short, "--save", "run", "--keep-checkpoints", 1)[0] == cli(*RESUME, "--save", "fork")[0] == 0
    assert (Checkpoints("run").steps(), Checkpoints("fork").steps()) == ([100, 200], [100, 300])


def test_own_files_a_callback_that_exits_costs_no_steps(cli, short):
    Path("leave.py").write_text("import sys\ndef leave(actor, metrics, folder):\n    sys.exit(3)\n")
    with pytest.raises(SystemExit):
        cli(*short, "--save", "run", "--callbacks", "leave.py:leave")
    assert Checkpoints("run").steps() == [100]


def test_own_files_overwriting_a_sweep_spares_a_users_files(cli, short, monkeypatch):
    def in_this_process(job, should_stop):
        from runkit.sweep.worker import train_and_test

        job.log.parent.mkdir(exist_ok=True)
        job.log.touch()
        return train_and_test(job)

    monkeypatch.setattr("swarm_app.sweep.run_locally", in_this_process)
    flags = [*short, "--num-steps", 100, "--save", "sweep", "--jobs", 1]
    assert cli(*flags, "--seeds", 1, 2)[0] == 0
    shutil.copytree("sweep/runs/seed-1", "sweep/runs/kept_seed-1")
    are_there = put_own_files("sweep", "runs/seed-1/notes.txt", "logs/mine.log", "runs/my-seed-9/config.yaml")
    for flag in ("--load", "--fine-tune"):
        code, _, errors = cli(flag, "sweep/runs/seed-1", "--save", "sweep", "--overwrite")
        assert (code, "would clear sweep" in errors) == (2, True), errors
    assert cli(*flags, "--seeds", 1, "--overwrite")[0] == 0
    assert (are_there(), len(read_metrics("sweep/runs/kept_seed-1"))) == (True, 2)
    assert not list(Path("sweep").glob("*/seed-2*"))
