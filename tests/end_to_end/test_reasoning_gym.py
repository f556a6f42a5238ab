"""Whole runs on reasoning-gym's generators."""

from pathlib import Path
from statistics import fmean

import pytest

from end_to_end.jobs import assert_refused, column, seeded_metrics, succeeded, weights
from runkit import read_samples
from runkit.config_file import read_config

pytest.importorskip("reasoning_gym")

RECIPE = Path(__file__).parents[2] / "recipes/reasoning-gym.yaml"
TRAIN, HELD_OUT = (f"reasoning-gym:number_sequence{split}?max_terms=4" for split in ("", "/heldout"))


def test_gym_run_needs_no_reward(job):
    model = read_config("job.yaml").values["hf_checkpoint"]
    flags = f"--hf-checkpoint {model} --device cpu --prompt-data {TRAIN} --eval-prompt-data sequences {HELD_OUT}"
    sizes = "--num-rollout 1 --rollout-batch-size 2 --n-samples-per-prompt 2 --rollout-max-response-len 4"
    outcome = succeeded(job.command(f"{flags} {sizes} --eval-max-prompts 4 --save run"))
    assert "Data: endless" in outcome.log
    assert read_config("run/config.yaml").values["prompt_data"] == TRAIN
    assert list(column("run", "eval/sequences/reward/acc")) == [0, 1]
    assert column("run", "rollout/reward_errors") == {1: 0}


def test_gym_run_resumes_exactly(job):
    flags = f"--prompt-data {TRAIN} --rollout-batch-size 20 --n-samples-per-prompt 2"
    job.run(f"{flags} --num-rollout 3 --save whole")
    job.run(f"{flags} --num-rollout 2 --save parts")
    job.load("parts --num-rollout 3")
    assert (weights("parts"), seeded_metrics("parts")) == (weights("whole"), seeded_metrics("whole"))
    first, last = ({row["prompt"] for row in read_samples(Path("parts"), step)} for step in (1, 3))
    assert len(last - first) > 10
    assert_refused(job.command(f"--load parts --num-rollout 4 --prompt-data {TRAIN}&max_value=50"), "other prompts")


def test_gym_answers_are_responses_for_sft(job):
    model = read_config("job.yaml").values["hf_checkpoint"]
    flags = f"--hf-checkpoint {model} --device cpu --num-rollout 2 --rollout-batch-size 20 --loss-type"
    succeeded(job.command(f"{flags} sft --prompt-data {TRAIN} --save run"))
    rows = read_samples(Path("run"), 2)
    assert len(rows) == 20
    assert all(row["label"] in row["response"] for row in rows)
    assert_refused(job.command(f"{flags} sft --prompt-data reasoning-gym:graph_color --dry-run"), "gives no answers")
    assert_refused(job.command(f"{flags} dpo --prompt-data {TRAIN} --dry-run"), "chosen")


@pytest.mark.learning
def test_gym_recipe_gains_on_held_out_questions(job):
    succeeded(job.command(f"--config {RECIPE} --save run"))
    names = read_config(RECIPE).values["eval_prompt_data"]
    accuracies = [list(column("run", f"eval/{name}/reward/acc").values()) for name in names]
    assert fmean(each[-1] - each[0] for each in accuracies) >= 0.2
