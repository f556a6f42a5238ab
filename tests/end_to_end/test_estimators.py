from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, column, succeeded
from runkit import read_samples

SCALERL = Path(__file__).parents[2] / "recipes/scalerl.yaml"
ESTIMATORS = ["cispo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "dr_grpo", "dppo", "gdpo"]
PARTS = (
    '[{"name":"digits","custom_rm_path":"my_rewards.py:digits"},'
    '{"name":"noise","weight":%s,"custom_rm_path":"my_rewards.py:varied"}]'
)
OWN_RLOO = """
from relax_core import Algorithm, TokenLoss, register_algorithm

def advantage(rewards, config, group):
    return group.lengths + 10 * group.truncated + 100 * group.id + config.algorithm_options["shift"]

def loss(inputs, config):
    return TokenLoss(-inputs.advantages * inputs.log_probs)

register_algorithm("rloo", Algorithm(advantage=advantage, loss=loss))
"""


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_learn_a_reward_on_held_out_prompts(job, name):
    reward = f"--reward-parts {PARTS % 0.05}" if name == "gdpo" else "--custom-rm-path my_rewards.py:digits"
    groups = "32 --n-samples-per-prompt 1" if name == "reinforce_plus_plus" else "4 --n-samples-per-prompt 8"
    job.run(
        f"--advantage-estimator {name} {reward} --lr 1e-2 --num-rollout 16 --rollout-batch-size {groups} "
        "--global-batch-size 16 --eval-prompt-data heldout heldout.jsonl --n-samples-per-eval-prompt 8 --save run"
    )
    heldout = column("run", "eval/heldout")
    assert heldout[0] < 0.3
    assert heldout[16] > 0.7


@pytest.mark.learning
@pytest.mark.parametrize("name", [*ESTIMATORS, "scalerl"])
def test_estimators_learn_the_quickstart(job, name):
    succeeded(
        job.command(
            f"--config {SCALERL} --save run" if name == "scalerl" else f"--advantage-estimator {name} --save run"
        )
    )
    heldout = column("run", "eval/heldout")
    assert heldout[20] > heldout[0] + 0.2


def test_estimators_scalerls_recipe_learns_a_reward(job, tiny_model):
    task = "--prompt-data train.jsonl --custom-rm-path my_rewards.py:digits --rollout-max-response-len 4 --lr 1e-2"
    succeeded(job.command(f"--config {SCALERL} --hf-checkpoint {tiny_model()} {task} --num-rollout 10 --save run"))
    rewards = column("run", "rollout/reward")
    assert rewards[1] < 0.3
    assert rewards[10] > 0.7


def test_estimators_gdpo_takes_the_parts_weights_from_the_run(job):
    job.run(f"--advantage-estimator gdpo --reward-parts {PARTS % 0} --rollout-batch-size 4 --num-rollout 1 --save run")
    rows = read_samples("run", 1)
    for group in range(4):
        own = [row for row in rows if row["group"] == group]
        assert len({row["advantage"] for row in own}) == len({row["rewards"]["digits"] for row in own})
    assert sum(row["advantage"] ** 2 for row in rows) == pytest.approx(len(rows) - 1, rel=1e-4)


def test_estimators_refuse_a_group_of_one_only_where_it_teaches_nothing(job):
    for name in sorted(set(ESTIMATORS) - {"reinforce_plus_plus"}):
        assert_refused(job.attempt(f"--advantage-estimator {name} --n-samples-per-prompt 1"), f"in {name} a group of")
    alone = "--advantage-estimator reinforce_plus_plus --n-samples-per-prompt 1 --rollout-batch-size 1"
    assert_refused(job.attempt(alone), "rollout_batch_size")


def test_estimators_of_the_users_own_replace_a_built_in_one_with_its_rules_and_defaults(job):
    Path("own.py").write_text(OWN_RLOO)
    job.run("--advantage-estimator rloo --num-rollout 1 --save run")
    assert "loss_aggregation: constant" in Path("run/config.yaml").read_text()
    own = '--plugins own.py --algorithm-options {"shift":0.5} --n-samples-per-prompt 1 --eps-clip 0.1'
    assert "your own rloo" in job.load(f"run {own} --num-rollout 2").log
    assert "loss_aggregation: constant" not in Path("run/config.yaml").read_text()
    for row in read_samples("run", 2):
        expected = row["response_length"] + 10 * (row["status"] == "truncated") + 100 * row["group"] + 0.5
        assert row["advantage"] == expected


def test_estimators_gradient_does_not_depend_on_micro_batches(job):
    flags = (
        "--advantage-estimator cispo --loss-aggregation prompt --use-tis --tis-level geometric --tis-mode mask "
        "--use-opsm --global-batch-size 4 --optimizer sgd --lr 0.1 --num-rollout 1"
    )
    job.run(f"{flags} --save packed")
    job.run(f"{flags} --micro-batch-size 1 --save single")
    for metric in ("train/grad_norm", "train/loss", "train/opsm_fraction"):
        assert column("single", metric) == pytest.approx(column("packed", metric), rel=1e-4)


@pytest.mark.parametrize("aggregation", ["sample", "prompt", "token", "constant"])
def test_estimators_masking_every_sample_as_truncated_trains_nothing(job, aggregation):
    masking = f"--mask-truncated-completions --loss-aggregation {aggregation}"
    job.run(f"{masking} --entropy-coef 0.1 --rollout-max-response-len 2 --num-rollout 1 --save run")
    assert (column("run", "rollout/truncated"), column("run", "train/grad_norm")) == ({1: 1}, {1: 0})
