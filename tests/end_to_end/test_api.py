import asyncio
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, weights
from relax_app import TrainConfig, train
from runkit import read_config, read_metrics


def test_api_trains_on_a_lambda_and_no_other_reward_resumes_it(job, tiny_model):
    bonus = 10
    result = train(
        "job.yaml",
        reward=lambda sample: bonus + sample.trajectory_id,
        reward_workers=1,
        hf_checkpoint=tiny_model(),
        eval_prompt_data={"heldout": Path("heldout.jsonl")},
        save="run",
    )
    assert (result.folder, result.exit_code, result.metrics) == (Path("run"), 0, read_metrics("run"))
    assert result.metrics[-1]["rollout/reward"] == 11.5
    assert_refused(job.command("--load run --num-rollout 3"), "no reward")


def test_api_inside_a_running_loop_matches_the_command(job):
    async def notebook_cell():
        return train(TrainConfig(**read_config("job.yaml").values), advantage_estimator="dapo", save="cell")

    job.run("--advantage-estimator dapo --save command")
    assert weights(asyncio.run(notebook_cell()).folder) == weights("command")


def test_api_raises_value_error_for_a_mistake(job):
    with pytest.raises(ValueError, match="did you mean num_rollout"):
        train("job.yaml", num_rollouts=1)
