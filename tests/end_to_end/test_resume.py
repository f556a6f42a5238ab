import shutil
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, contents, seeded_metrics, weights, write_rows


def test_resume_into_another_folder_matches_an_unbroken_run(job):
    job.run("--num-rollout 4 --save unbroken")
    job.run("--save run")
    before = contents("run")
    job.load("run --num-rollout 4 --save fork")
    assert weights("fork") == weights("unbroken")
    assert seeded_metrics("fork") == seeded_metrics("unbroken")
    assert contents("run") == before


def test_resume_refuses_other_data_another_model_and_fewer_steps(job, tiny_model):
    job.run("--save run")
    before = contents("run")
    write_rows("other.jsonl", [{"input": "other"}])
    for flags, cause in {
        "--prompt-data other.jsonl": "other prompts",
        "--seed 1": "seed",
        f"--hf-checkpoint {tiny_model(seed=1)}": "another model",
        "--num-rollout 1": "already at step 2",
    }.items():
        assert_refused(job.command(f"--load run --num-rollout 3 {flags}"), cause)
    assert contents("run") == before


def test_resume_accepts_files_that_moved_and_says_what_changed(job, tiny_model):
    job.run("--save run")
    shutil.copytree(tiny_model(), "moved")
    Path("train.jsonl").rename("renamed.jsonl")
    outcome = job.load("run --hf-checkpoint moved --prompt-data renamed.jsonl --num-rollout 3 --lr 0.5")
    assert "lr is 0.5, not 0.001" in outcome.log
    assert seeded_metrics("run")[-1]["train/lr"] == pytest.approx(0.5)


def test_resume_of_a_complete_run_keeps_its_settings(job):
    job.run("--load run --save run")
    before = Path("run/config.yaml").read_text(), seeded_metrics("run")
    assert "complete" in job.run("--load run --save run --lr 0.5").log
    assert (Path("run/config.yaml").read_text(), seeded_metrics("run")) == before
