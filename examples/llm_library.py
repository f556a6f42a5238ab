"""GRPO on the relax packages alone, with evaluation and resume: python llm_library.py [MODEL] [FOLDER]

It trains two steps, and then starts again as a new process would, and trains on from the checkpoint in FOLDER.
"""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from relax_backends import BackendConfig, BackendPlan, Models
from relax_core import Job, Sample
from relax_rollout import Task, TaskConfig


class Config(TaskConfig, BackendConfig):
    """Takes the settings of `train-llm`, but for those of its run folder."""


def digit_share(sample: Sample) -> float:
    return sum(map(str.isdigit, sample.response)) / max(1, len(sample.response))


def train(model: str, folder: Path, steps: int) -> dict[int, dict[str, float]]:
    config = Config(
        hf_checkpoint=model,
        prompt_data="builtin:sums",
        eval_prompt_data={"heldout": "builtin:sums/heldout"},
        eval_max_prompts=16,
        eval_interval=2,
        rollout_batch_size=4,
        rollout_max_response_len=8,
        lr=1e-5,
    )
    models = Models.of(config)  # Reads each model's config and tokenizer, but no weights.
    task = Task(config, models, reward=digit_share)  # Reads and checks the data.
    job = Job(task, BackendPlan(models, task), steps)  # Checks that the job fits in memory.
    return asyncio.run(job.train(folder))


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with TemporaryDirectory() as scratch:
        folder = Path(sys.argv[2] if len(sys.argv) > 2 else scratch)
        train(model, folder, steps=2)
        for step, metrics in train(model, folder, steps=4).items():
            shown = {name: round(metrics[name], 3) for name in ("rollout/reward", "eval/heldout") if name in metrics}
            print(f"step {step}: {shown}")
