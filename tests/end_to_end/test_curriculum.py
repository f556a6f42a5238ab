"""--prompt-sampler, from the command line."""

import json
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, checkpoint_file, column, seeded_metrics, weights
from runkit import read_samples

THIRDS = """
async def reward(sample):
    return [1, sum(map(ord, sample.response)) % 2, 0][sample.label % 3]
"""
OWN = """
class OnlyOdd:
    def __init__(self, args, memory):
        self.memory = memory

    def skip(self, prompt, step, coin):
        return None if prompt.label % 2 else "even"

    def observe(self, prompt, step, samples):
        self.memory["samples"] = [self.memory.get("samples", [0])[0] + len(samples)]
"""


def remembered(run):
    return json.loads(checkpoint_file(run, name="prompt_sampler.json").read_text())["samplers"]


def test_pass_rate_resumes_exactly(job):
    Path("thirds.py").write_text(THIRDS)
    flags = "--prompt-sampler pass-rate --custom-rm-path thirds.py:reward --rollout-batch-size 4 --dynamic-sampling"
    job.run(f"{flags} --num-rollout 5 --save unbroken")
    job.run(f"{flags} --num-rollout 2 --save run")
    job.load("run --num-rollout 5")
    assert seeded_metrics("run") == seeded_metrics("unbroken")
    assert (weights("run"), remembered("run")) == (weights("unbroken"), remembered("unbroken"))
    assert column("run", "sampler/skipped")[3] > 0


def test_own_sampler_joins_a_run_and_resumes_from_another_folder(job, monkeypatch):
    Path("own.py").write_text(OWN)
    job.run("--num-rollout 1 --save run")
    assert not checkpoint_file("run", name="prompt_sampler.json").exists()
    job.load("run --num-rollout 2 --prompt-sampler own.py:OnlyOdd")
    monkeypatch.chdir("run")
    job.load(". --num-rollout 3")
    assert {row["label"] % 2 for step in (2, 3) for row in read_samples(".", step)} == {1}
    assert remembered(".") == {"OnlyOdd": {"samples": [16]}}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--prompt-sampler pass_rate", "Did you mean 'pass-rate'?"),
        ("--prompt-sampler my_rewards.py:varied", "not a class with the methods skip and observe"),
        ("--prompt-sampler retire --n-samples-per-prompt 1 --advantage-estimator ppo", "a group of one"),
        ("--retire-pass-rate 0.5", "needs --prompt-sampler"),
        ("--prompt-sampler retire --loss-type sft", "prompt_sampler is for reinforcement learning"),
    ],
)
def test_sampler_mistakes_are_refused_before_training(job, flags, said):
    assert_refused(job.attempt(f"{flags} --dry-run"), said)
