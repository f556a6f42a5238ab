"""A run changes only what it wrote, and only once every check has passed."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from end_to_end.jobs import assert_refused, checkpoint_file
from folder_contents import everything_in, flip_last_byte, put_own_files
from relax_core import InputError
from runkit import Checkpoints, UsageError

RESUME = "--load run --num-rollout 3"


def assert_refused_unchanged(job, flags, *causes):
    before = everything_in(".")
    for dry_run in ("--dry-run", ""):
        assert_refused(job.command(f"{flags} {dry_run}"), *causes)
    assert {path: kept for path, kept in everything_in(".").items() if "__pycache__" not in path.parts} == {
        path: kept for path, kept in before.items() if "__pycache__" not in path.parts
    }


def test_own_files_a_users_folder_is_no_run(job):
    put_own_files("proj", "metrics.jsonl", "samples/2024.jsonl", "checkpoints/step-000100/model.pt")
    shutil.copy("job.yaml", "proj/config.yaml")
    for flags in ("--load proj --save proj", "--load proj --save proj --overwrite", "--load proj"):
        assert_refused_unchanged(job, f"--config proj/config.yaml {flags}", "config.yaml")


def test_own_files_a_resume_checks_everything_before_it_writes(job):
    job.run("--save run")
    shutil.copytree("run", "whole")
    state, optimizer = (checkpoint_file("run", name=name) for name in ("state.json", "optimizer.safetensors"))
    for damage, cause in [
        (lambda: flip_last_byte(optimizer), "optimizer.safetensors is damaged"),
        (lambda: state.write_text(state.read_text().replace('"issued": 4', '"issued": 6')), "state.json"),
        (lambda: shutil.rmtree("run/checkpoints"), "lost the run's checkpoints"),
        (lambda: put_own_files("run", "samples/3.jsonl"), "3.jsonl was not written"),
    ]:
        damage()
        assert_refused_unchanged(job, RESUME, cause)
        shutil.rmtree("run")
        shutil.copytree("whole", "run")


@pytest.mark.parametrize(
    ("failing", "error"),
    [("relax_backends.TorchTrainer.load", InputError), ("relax_app.single_run.wandb_log", UsageError)],
)
def test_own_files_a_failure_after_the_models_load_changes_nothing(job, monkeypatch, failing, error):
    def refuse(*_):
        raise error("refused late")

    job.run("--save run")
    job.load("run --save old")
    monkeypatch.setattr(failing, refuse)
    before = everything_in("run"), everything_in("old")
    for flags in ("", "--save old --overwrite", "--save new/run"):
        assert_refused(job.command(f"{RESUME} --lr 0.5 {flags}"), "refused late")
    assert (everything_in("run"), everything_in("old"), Path("new").exists()) == (*before, False)


def test_own_files_the_best_step_moves_to_a_new_folder_and_is_exported(job):
    Path("peak.py").write_text(
        "import os\n"
        "scores = iter([1] if os.path.exists('run') else [0, 5, 2])\n"
        "async def reward(sample):\n"
        "    return next(scores, 1) if sample.source == 'heldout' else sample.trajectory_id\n"
    )
    job.run(
        "--custom-rm-path peak.py:reward --eval-prompt-data heldout heldout.jsonl --eval-max-prompts 1 "
        "--eval-interval 1 --keep-checkpoints 1 --save run"
    )
    job.command(f"{RESUME} --save fork --checkpoint best --save-hf out")
    assert Checkpoints("fork").steps() == [1, 3]
    exported, best = load_file("out/model.safetensors"), load_file(checkpoint_file("run", 1))
    torch.testing.assert_close(exported, best, rtol=0, atol=0)


def test_own_files_a_linked_checkpoint_is_left_alone(job):
    job.run("--save run --keep-checkpoints 1")
    (link := Path("run/checkpoints/step-000002")).rename("disk")
    link.symlink_to(Path("disk").resolve())
    before = everything_in("disk")
    for steps in (3, 4):
        job.load(f"run --num-rollout {steps}")
    assert (Checkpoints("run").steps(), everything_in("disk")) == ([4], before)


def test_own_files_a_checkpoint_that_lacks_a_shard_is_not_committed(job, monkeypatch):
    from relax_backends.trainer.checkpoint import TrainerState, write_shard

    job.run("--save run --keep-checkpoints 1")
    half = TrainerState(weights={"weight": torch.ones(2)}, optimizer={}, updates=3)
    monkeypatch.setattr("relax_backends.TorchTrainer.save", lambda _, directory: write_shard(directory, half, 0, 2))
    outcome = job.command(RESUME)
    assert (outcome.code, "00002-of-00002" in outcome.log, Checkpoints("run").steps()) == (1, True, [2])
