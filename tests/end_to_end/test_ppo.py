from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, checkpoint_file, column, seeded_metrics, weights

PPO = "--advantage-estimator ppo --n-samples-per-prompt 1 --rollout-batch-size 16"
HELDOUT = "--eval-prompt-data heldout heldout.jsonl"


def critic_weights(run):
    return checkpoint_file(run, name="critic/model.safetensors").read_bytes()


def test_ppo_learns_from_one_response_a_prompt(job):
    flags = "--custom-rm-path my_rewards.py:digits --lr 1e-2 --lambd 0.9 --num-rollout 25 --rollout-batch-size 48"
    job.run(f"{PPO} {HELDOUT} {flags} --save run")
    heldout = column("run", "eval/heldout")
    assert heldout[25] > max(0.8, heldout[0] + 0.4)
    assert max(column("run", "train/logprob_gap").values()) < 1e-4


def test_critic_learns_the_value_of_each_prompt(job):
    Path("by_case.py").write_text("async def reward(sample):\n    return float(sample.prompt.islower())\n")
    job.run(f"{PPO} --custom-rm-path by_case.py:reward --num-rollout 20 --lr 0 --critic-lr 1e-2 --save run")
    explained = column("run", "critic/explained_variance")
    assert explained[1] == pytest.approx(0, abs=1e-6)
    assert explained[20] > 0.8


def test_ppo_resumes_exactly_with_its_critic(job):
    flags = f"{PPO} --global-batch-size 8 --kl-coef 0.05 --num-critic-only-steps 1 --gamma 0.9"
    job.run(f"{flags} --num-rollout 4 --save whole")
    job.run(f"{flags} --num-rollout 2 --save parts")
    job.load("parts --num-rollout 4")
    assert seeded_metrics("parts") == seeded_metrics("whole")
    assert (weights("parts"), critic_weights("parts")) == (weights("whole"), critic_weights("whole"))


def test_warm_up_trains_only_the_critic(job):
    job.run(f"{PPO} --num-critic-only-steps 2 --critic-lr 1e-2 --save warm")
    job.run(f"{PPO} --lr 0 --save still")
    assert weights("warm") == weights("still")
    assert critic_weights("warm") != critic_weights("still")
    assert column("warm", "critic/lr") == {1: 1e-2, 2: 1e-2}


def test_run_without_a_critic_goes_on_as_ppo_and_exports_the_policy_alone(job):
    job.run("--save run")
    assert "begins untrained" in job.load("run --advantage-estimator ppo --num-rollout 3 --save-hf out").log
    assert list(column("run", "critic/loss")) == [3]
    assert [file.name for file in Path("out").rglob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--critic-lr 1e-3", "critic_lr needs a critic"), (f"{PPO} --critic-load ./gone", "critic_load")],
)
def test_critic_mistakes_are_named(job, flags, said):
    assert_refused(job.attempt(f"{flags} --dry-run"), said)
