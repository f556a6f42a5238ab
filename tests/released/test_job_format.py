"""A checkpoint of `relax_core.Job.train` in its format 1."""

import asyncio
import json
import shutil
from pathlib import Path

from safetensors.torch import load_file

from relax_backends import BackendConfig, BackendPlan, Models
from relax_core import Job
from relax_rollout import Task, TaskConfig

FORMATS = Path(__file__).parent / "formats"


class Config(TaskConfig, BackendConfig):
    pass


async def varied(sample):
    return sum(map(ord, sample.response)) % 97 / 97


def train(folder, steps):
    config = Config(
        hf_checkpoint=str(FORMATS / "1/model"),
        prompt_data=str(FORMATS / "1/prompts.jsonl"),
        device="cpu",
        lora_rank=1,
        lora_target_modules=["q_proj"],
        rollout_batch_size=2,
        rollout_max_response_len=4,
    )
    models = Models.of(config)
    task = Task(config, models, reward=varied)
    return asyncio.run(Job(task, BackendPlan(models, task), steps).train(folder))


def test_formats_a_jobs_checkpoint_is_resumed(tmp_path):
    folder = shutil.copytree(FORMATS / "2/job", tmp_path / "job")
    stored = json.loads((folder / "step-000001/job.json").read_text())
    assert train(folder, steps=2)[1] == stored["metrics"]["1"]
    optimizer = load_file(folder / "step-000002/optimizer.safetensors")
    assert {int(count) for key, count in optimizer.items() if key.endswith("/step")} == {2}
