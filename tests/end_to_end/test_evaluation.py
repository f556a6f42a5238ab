import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from end_to_end.jobs import column, contents, seeded_metrics, succeeded, weights, write_rows
from runkit import EVALUATIONS, read_samples, sample_steps

HELDOUT = "--eval-prompt-data heldout heldout.jsonl"


@pytest.mark.parametrize(
    ("flags", "steps"), [("", [0, 3]), ("--eval-interval 2", [0, 2, 3]), ("--skip-eval-before-train", [3])]
)
def test_evaluation_comes_first_at_intervals_and_last(job, flags, steps):
    job.run(f"{HELDOUT} {flags} --num-rollout 3 --save run")
    assert list(column("run", "eval/heldout")) == steps


def test_evaluation_does_not_change_what_is_trained(job):
    job.run(f"{HELDOUT} --eval-interval 1 --n-samples-per-eval-prompt 2 --save watched")
    job.run("--save unwatched")
    assert weights("watched") == weights("unwatched")


def test_evaluation_alone_prints_pass_at_k_and_writes_nothing(job):
    Path("first.py").write_text("async def reward(sample):\n    return sample.trajectory_id == 0\n")
    outcome = job.run(
        f"{HELDOUT} --eval-only --n-samples-per-eval-prompt 4 --eval-max-response-len 1 "
        "--custom-rm-path first.py:reward"
    )
    printed = json.loads(outcome.out)
    assert [printed[f"eval/heldout/pass@{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert (printed["eval/heldout"], printed["eval/heldout/response_length"]) == (0.25, 1)
    assert not Path("runs").exists()


def test_evaluation_of_a_model_with_no_training_data_is_saved_and_repeats(job, tiny_model):
    scoring = f"{HELDOUT} --custom-rm-path my_rewards.py:varied --rollout-max-response-len 4"
    succeeded(job.command(f"--eval-only --hf-checkpoint {tiny_model()} {scoring} --save scored"))
    succeeded(job.command("--config scored/config.yaml --save again"))
    assert column("again", "eval/heldout") == column("scored", "eval/heldout") != {}


def test_evaluation_of_a_checkpoint_matches_the_run_and_repeats_from_its_config(job):
    job.run(f"{HELDOUT} --eval-interval 1 --save-interval 1 --lr 3e-2 --save run")
    scores, before = column("run", "eval/heldout"), contents("run")
    assert len(set(scores.values())) == 3
    assert json.loads(job.load("run --eval-only").out)["eval/heldout"] == scores[2]

    job.load("run --eval-only --checkpoint 1 --save scored")
    assert column("scored", "eval/heldout") == {1: scores[1]}
    succeeded(job.command("--config scored/config.yaml --save again"))
    assert seeded_metrics("again") == seeded_metrics("scored")
    assert contents("run") == before


def test_evaluation_responses_are_kept_and_follow_the_runs_history(job):
    job.run(f"{HELDOUT} --eval-interval 1 --save-interval 1 --n-samples-per-eval-prompt 2 --lr 3e-2 --save run")
    rows = {step: read_samples("run", step, EVALUATIONS) for step in sample_steps(Path("run"), EVALUATIONS)}
    means = {step: fmean(row["reward"] for row in own) for step, own in rows.items()}
    assert means == pytest.approx(column("run", "eval/heldout"))
    ids = [[(row["set"], row["prompt_id"]) for row in own] for own in rows.values()]
    assert (ids[0] == ids[2], len(ids[0]), len(set(ids[0]))) == (True, 8, 4)

    job.load("run --eval-only --checkpoint 1 --save scored")
    assert read_samples("scored", 1, EVALUATIONS) == rows[1]
    job.load("run --checkpoint 1 --save branch")
    assert {step: read_samples("branch", step, EVALUATIONS) for step in rows} == rows
    shutil.rmtree("run/checkpoints/step-000002")
    job.load("run --num-rollout 3 --eval-interval 3")
    assert sample_steps(Path("run"), EVALUATIONS) == [0, 1, 3]


def test_reward_is_logged_by_source_in_training_and_evaluation(job):
    Path("label.py").write_text("async def reward(sample):\n    return sample.label\n")
    write_rows("ones.jsonl", [{"input": "a", "label": 1}])
    write_rows("twos.jsonl", [{"input": "b", "label": 2}])
    write_rows("heldout.jsonl", [{"input": "c", "label": n, "data_source": f"kind{n % 2}"} for n in range(4)])
    mix = '[{"path":"ones.jsonl"},{"path":"twos.jsonl"}]'
    job.run(f"{HELDOUT} --prompt-data {mix} --rollout-batch-size 1 --custom-rm-path label.py:reward --save run")
    found = [{key: row[key] for key in row if "by_source" in key} for row in seeded_metrics("run")]
    evaluated = {"eval/heldout/reward_by_source/kind0": 1, "eval/heldout/reward_by_source/kind1": 2}
    assert found == [evaluated, {"rollout/reward_by_source/ones": 1}, {"rollout/reward_by_source/twos": 2} | evaluated]
