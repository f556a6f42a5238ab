"""The two flags of routing replay, through the app."""

import pytest

from end_to_end.jobs import assert_refused, column, weights
from end_to_end.test_agents import TOOLS, job  # noqa: F401

# ruff: noqa: F811
FLAGS = ["--use-routing-replay", "--use-rollout-routing-replay"]
TWO_UPDATES = "--global-batch-size 4 --lr 3e-2"


def test_routing_flags_keep_the_experts_for_a_steps_later_updates(job, tiny_model):
    both = f"--hf-checkpoint {tiny_model('qwen3_moe')} {TWO_UPDATES} --num-rollout 1 --kl-loss-coef 0.1"
    for run, flag in zip(("old", "engine", "free"), [*FLAGS, ""], strict=True):
        job.run(f"{both} {flag} --save {run}")
        assert column(run, "train/logprob_gap")[1] < 1e-4
    # In float32 the engine and the old policy choose alike.
    assert column("old", "train/routing_mismatch") == column("engine", "train/routing_mismatch")
    assert 0 < column("old", "train/routing_mismatch")[1] < 0.5
    assert column("free", "train/routing_mismatch") == {}
    assert weights("old") == weights("engine") != weights("free")


def test_routing_flags_replay_the_engines_experts_over_an_agents_turns(job, tiny_model):
    job.run(f"--hf-checkpoint {tiny_model('qwen3_moe')} {TOOLS} --use-rollout-routing-replay --save run")
    assert min(column("run", "rollout/turns").values()) > 1
    assert max(column("run", "train/logprob_gap").values()) < 1e-4
    assert column("run", "train/routing_mismatch") == {1: 0, 2: 0}


@pytest.mark.parametrize("flag", FLAGS)
def test_routing_flags_are_refused_by_a_dense_model_and_on_the_plain_path(job, tiny_model, flag):
    setting = flag.removeprefix("--").replace("-", "_")
    assert_refused(job.attempt(f"{TWO_UPDATES} {flag}"), f"{setting}: ", "it has no experts")
    plain = tiny_model("olmoe", num_experts=4, num_experts_per_tok=2)
    assert_refused(job.attempt(f"{TWO_UPDATES} {flag} --hf-checkpoint {plain}"), f"{setting}: ", "plain path")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rollout-backend sglang --sglang-engine-kinds regular regular", "SGLang's router"),
        (
            '--train-backend megatron --resource {"actor":[1,0],"rollout":[1,0]} --megatron-moe-router-fusion true',
            "moe_router_fusion",
        ),
    ],
)
def test_routing_flags_are_refused_where_a_backend_would_bypass_them(job, tiny_model, flags, cause):
    model = f"--hf-checkpoint {tiny_model('qwen3_moe')}"
    assert_refused(job.attempt(f"{model} {flags} --use-rollout-routing-replay --dry-run"), cause)
