"""`relax_core.Job`, with no app."""

import asyncio
import json
from pathlib import Path

import pytest

from relax_backends import BackendConfig, BackendPlan, Models
from relax_core import InputError, Job
from relax_rollout import Task, TaskConfig
from runkit import read_metrics


class Config(TaskConfig, BackendConfig):
    pass


@pytest.fixture
def train(job, tiny_model):
    def run(folder, steps, **settings):
        config = Config(
            hf_checkpoint=str(tiny_model()),
            device="cpu",
            prompt_data="train.jsonl",
            eval_prompt_data={"heldout": "heldout.jsonl"},
            custom_rm_path="my_rewards.py:varied",
            rollout_batch_size=2,
            n_samples_per_prompt=4,
            rollout_max_response_len=4,
            eval_interval=2,
            lr=1e-3,
            **settings,
        )
        models = Models.of(config)
        task = Task(config, models)
        return untimed(asyncio.run(Job(task, BackendPlan(models, task), steps).train(folder)))

    return run


def untimed(steps):
    return {
        step: {k: v for k, v in row.items() if k.startswith(("rollout/", "train/", "eval/"))}
        for step, row in steps.items()
    }


def test_job_resumes_its_prompt_sampler(train):
    settings = {"prompt_sampler": "retire", "pass_reward": 0.1}
    train("run", 8, **settings)
    assert train("run", 10, **settings) == train("unbroken", 10, **settings) != train("uniform", 10)


@pytest.mark.parametrize("algorithm", ["dapo", "ppo"])
def test_job_resumed_gives_the_commands_metrics(job, train, algorithm):
    train("library", 2, advantage_estimator=algorithm)
    resumed = train("library", 4, advantage_estimator=algorithm)
    flags = "--num-rollout 4 --eval-prompt-data heldout heldout.jsonl --eval-interval 2 --save run"
    job.run(f"--advantage-estimator {algorithm} {flags}")
    assert resumed == untimed({row["step"]: row for row in read_metrics(Path("run"))})
    assert sorted(path.name for path in Path("library").iterdir()) == ["step-000002", "step-000004"]


def test_job_refuses_a_checkpoint_that_it_cannot_continue(train):
    train("run", 2)
    with pytest.raises(InputError, match=r"other inputs \(data\)"):
        train("run", 3, seed=1)
    with pytest.raises(InputError, match="already at step 2"):
        train("run", 1)
    state = Path("run/step-000002/job.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="newer relax-core"):
        train("run", 3)
