import shutil
from collections import Counter
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, contents, seeded_metrics, weights, write_rows
from runkit import Checkpoints, read_metrics, read_samples, sample_steps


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
        "--no-rollout-shuffle": "--allow-data-change",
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


def test_branch_from_any_checkpoint_equals_the_original(job):
    flags = "--eval-prompt-data heldout heldout.jsonl --eval-interval 1 --save-interval 1 --keep-checkpoints none"
    job.run(f"{flags} --advantage-estimator ppo --num-rollout 4 --lr 3e-2 --lr-decay-style linear --save run")
    before = contents("run")
    for which in ("1", "best"):
        job.load(f"run --checkpoint {which} --save from-{which}")
        assert (weights(f"from-{which}"), seeded_metrics(f"from-{which}")) == (weights("run"), seeded_metrics("run"))
    assert sample_steps(Path("from-1")) == [2, 3, 4]

    job.load("run --checkpoint 1 --num-rollout 2 --lr 0.5 --save other")
    assert Checkpoints("other").steps() == [1, 2]
    assert [row["train/lr"] for row in read_metrics("other")[1:]] == [0.03, 0.25]
    assert_refused(job.command("--load run --checkpoint 1"), "--save NEW")
    assert_refused(job.command("--load run --checkpoint 9 --save absent"), "available: 1, 2, 3, 4")
    assert contents("run") == before


def prompts_of(run, steps):
    return [row["prompt"] for step in steps for row in read_samples(run, step) if row["trajectory"] == 0]


def numbered(path, *numbers):
    write_rows(path, [{"input": f"row {number}"} for number in numbers])


@pytest.mark.parametrize("flags", ["", "--over-sampling-batch-size 3"])
def test_resume_with_changed_data_gives_each_row_one_turn_an_epoch_and_stays_exact(job, flags):
    numbered("train.jsonl", *range(8))
    job.run(f"{flags} --save run")
    numbered("train.jsonl", *reversed(range(12)))
    job.load("run --allow-data-change --num-rollout 12 --save unbroken")
    job.load("run --allow-data-change --num-rollout 4")
    job.load("run --num-rollout 12")
    assert (weights("run"), seeded_metrics("run")) == (weights("unbroken"), seeded_metrics("unbroken"))
    for epoch in (range(1, 7), range(7, 13)):
        assert list(Counter(prompts_of("run", epoch)).values()) == [1] * 12


def test_resume_with_added_data_trains_on_the_new_rows_to_end_its_epoch(job):
    numbered("train.jsonl", *range(4))
    job.run("--num-epoch 1 --save run")
    numbered("train.jsonl", *range(8))
    job.load("run --allow-data-change")
    assert sample_steps(Path("run")) == [1, 2, 3, 4]
    assert len(set(prompts_of("run", range(1, 5)))) == 8
    assert_refused(job.attempt("--allow-data-change"), "--load")


def test_resume_with_added_data_keeps_an_endless_source_fresh_under_a_prompt_sampler(job):
    pytest.importorskip("reasoning_gym")
    job.run("--prompt-data reasoning-gym:chain_sum --prompt-sampler pass-rate --save run")
    mix = '[{"path":"train.jsonl"},{"path":"reasoning-gym:chain_sum"}]'
    job.load(f"run --allow-data-change --prompt-data {mix} --num-rollout 5 --save unbroken")
    job.load(f"run --allow-data-change --prompt-data {mix} --num-rollout 3")
    job.load("run --num-rollout 5")
    assert len(set(prompts_of("run", range(1, 6)))) == 10
    assert weights("run") == weights("unbroken")
