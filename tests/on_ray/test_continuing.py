"""What a run's workers must learn from its driver when it goes on from another run."""

import shutil

import pytest

from end_to_end.jobs import write_rows
from on_ray.drivers import resource
from runkit import EVALUATIONS, SAMPLES, read_samples

pytestmark = pytest.mark.ray


def test_fine_tuned_run_goes_on_with_other_data_on_ray_as_in_one_process(job, drivers):
    job.run("--lora-rank 2 --lr 3e-2 --save source")
    job.run(
        "--fine-tune source --eval-prompt-data heldout heldout.jsonl --kl-loss-coef 0.1 --num-rollout 1 --save run"
    )
    shutil.rmtree("source")
    write_rows("train.jsonl", [{"input": f"{word} {n}:", "label": n} for n in range(9) for word in ("Cd", "ab")])
    flags = "--load run --allow-data-change --num-rollout 2"
    job.run(f"{flags} --save here")
    drivers.run(f"{flags} {resource()} --colocate --save on-ray")
    for directory in (SAMPLES, EVALUATIONS):
        ours, theirs = (read_samples(run, 2, directory) for run in ("on-ray", "here"))
        assert [(row["prompt_id"], row["response"]) for row in ours] == [
            (row["prompt_id"], row["response"]) for row in theirs
        ]
