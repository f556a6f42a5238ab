import json
from pathlib import Path

import pytest

from end_to_end.jobs import column, contents, seeded_metrics, succeeded, weights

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
