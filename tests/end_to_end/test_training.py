import re
from pathlib import Path

import pytest

from end_to_end.jobs import column, seeded_metrics, weights, write_rows
from runkit import read_config, read_samples
from tiny_models import FAST_FAMILIES


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "gspo", "sapo"])
def test_training_learns_a_reward_on_held_out_prompts(job, algorithm):
    # With four tokens, DAPO's full length penalty would make silence pay best.
    own = "--overlong-penalty-factor 0.05 --max-sampling-rounds 2" if algorithm == "dapo" else ""
    job.run(
        f"--advantage-estimator {algorithm} --custom-rm-path my_rewards.py:digits --lr 1e-2 --num-rollout 16 "
        "--rollout-batch-size 4 --n-samples-per-prompt 8 --global-batch-size 16 "
        f"--eval-prompt-data heldout heldout.jsonl --n-samples-per-eval-prompt 8 {own} --save run"
    )
    heldout = column("run", "eval/heldout")
    assert heldout[0] < 0.3
    assert heldout[16] > 0.7


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "gpt_oss"])
def test_training_teaches_each_kind_of_layer(job, tiny_model, family):
    job.run(
        f"--hf-checkpoint {tiny_model(family)} --custom-rm-path my_rewards.py:digits --lr 1e-2 --num-rollout 24 "
        "--rollout-batch-size 4 --n-samples-per-prompt 8 --global-batch-size 16 "
        "--eval-prompt-data heldout heldout.jsonl --n-samples-per-eval-prompt 8 --save run"
    )
    heldout = column("run", "eval/heldout")
    assert heldout[0] < 0.3
    assert heldout[24] > 0.7


@pytest.mark.parametrize(
    "where",
    [
        "--device cpu",
        pytest.param("--device cuda", marks=pytest.mark.gpu),
        pytest.param("--device cuda --kernels reference", marks=pytest.mark.gpu),
    ],
)
def test_training_learns_in_bfloat16(job, where):
    job.run(
        f"{where} --dtype bfloat16 --custom-rm-path my_rewards.py:digits --lr 1e-2 --num-rollout 16 "
        "--rollout-batch-size 4 --n-samples-per-prompt 8 --global-batch-size 16 "
        "--eval-prompt-data heldout heldout.jsonl --n-samples-per-eval-prompt 8 --save run"
    )
    heldout = column("run", "eval/heldout")
    assert heldout[0] < 0.3
    assert heldout[16] > 0.7
    assert max(column("run", "train/logprob_gap").values()) < 0.05


@pytest.mark.parametrize(
    ("family", "path"), [*((family, "fast path") for family in FAST_FAMILIES), ("gpt2", "plain path")]
)
def test_training_names_its_path_and_agrees_with_the_engine(job, tiny_model, family, path):
    outcome = job.run(
        f"--hf-checkpoint {tiny_model(family)} --rollout-temperature 0.7 --apply-chat-template --save run"
    )
    assert re.search(f"Compute: .*{path}", outcome.log)
    assert max(column("run", "train/logprob_gap").values()) < 1e-4
    assert min(column("run", "train/grad_norm").values()) > 0


def test_training_measures_kl_to_a_reference_that_stays_put(job):
    job.run("--kl-loss-coef 0.5 --kl-loss-type k2 --save held")
    job.run("--save free")
    kl = column("held", "train/kl")
    assert kl[1] < 1e-9
    assert kl[2] > 1e-5
    assert weights("held") != weights("free")


def test_training_takes_another_model_as_reference(job, tiny_model):
    job.run(f"--use-kl-loss --kl-loss-type k2 --ref-load {tiny_model(seed=1)} --num-rollout 1 --save run")
    assert column("run", "train/kl")[1] > 0.1


def test_training_clips_the_later_updates_of_a_step(job):
    job.run("--global-batch-size 2 --lr 1e-2 --eps-clip 0.01 --save run")
    assert column("run", "train/updates") == {1: 4, 2: 4}
    assert max(column("run", "train/clip_fraction").values()) > 0
    assert max(column("run", "train/logprob_gap").values()) < 1e-4


def test_training_with_dapo_fills_its_batch_with_groups_that_vary(job):
    Path("odd.py").write_text("async def reward(sample):\n    return sample.trajectory_id * (sample.label % 2)\n")
    flags = "--advantage-estimator dapo --over-sampling-batch-size 3 --no-rollout-shuffle"
    job.run(f"{flags} --custom-rm-path odd.py:reward --save run")
    assert column("run", "rollout/groups_trained") == column("run", "rollout/groups_filtered") == {1: 2, 2: 2}
    assert [{row["label"] for row in read_samples("run", step)} for step in (1, 2)] == [{1}, {3}]
    assert read_config("run/config.yaml").values["eps_clip_high"] == 0.28


def test_training_scores_each_source_of_a_mixture_its_own_way(job):
    write_rows("other.jsonl", [{"question": "Q", "answer": "zzzzzz"}])
    Path("seven.py").write_text("async def reward(sample):\n    return 7\n")
    mixture = (
        '[{"path":"train.jsonl","weight":3,"custom_rm_path":"seven.py:reward"},'
        '{"path":"other.jsonl","input_key":"question","label_key":"answer","rm_type":"f1"}]'
    )
    job.run(f"--prompt-data {mixture} --rollout-batch-size 4 --num-rollout 1 --save run")
    scored = sorted((row["source"], row["reward"]) for row in read_samples("run", 1))
    assert scored == [("other", 0)] * 4 + [("train", 7)] * 12


def test_training_uses_an_algorithm_and_a_reward_from_the_users_files(job):
    Path("mine.py").write_text(
        "from relax_core import Algorithm, TokenLoss, register_algorithm\n"
        "def loss(inputs, config):\n"
        "    return TokenLoss(-inputs.advantages * inputs.log_probs, {'mine': inputs.advantages * 0 + 3})\n"
        "register_algorithm('doubled', Algorithm(advantage=lambda rewards, config: 2 * rewards, loss=loss))\n"
        "def reward(args, sample):\n"
        "    return args.seed + sample.trajectory_id\n"
    )
    job.run(
        "--plugins mine.py --advantage-estimator doubled --custom-rm-path mine.py:reward --reward-workers 1 "
        "--seed 5 --num-rollout 1 --save run"
    )
    assert {(row["reward"], row["advantage"]) for row in read_samples("run", 1)} == {(r, 2 * r) for r in range(5, 9)}
    assert seeded_metrics("run")[0]["train/mine"] == pytest.approx(3)


def test_training_never_scores_a_failed_reward(job):
    Path("flaky.py").write_text("async def reward(sample):\n    return 1 / sample.trajectory_id\n")
    job.run("--custom-rm-path flaky.py:reward --save run")
    failed = [row for row in read_samples("run", 1) if row["error"]]
    assert [(row["reward"], row["advantage"], row["status"]) for row in failed] == [(None, None, "failed")] * 2
    assert column("run", "rollout/reward_errors") == {1: 2, 2: 2}

    outcome = job.attempt("--custom-rm-path flaky.py:reward --max-reward-error-share 0.1 --save strict")
    assert outcome.code == 1
    assert "ZeroDivisionError" in outcome.log


def test_training_counts_and_reports_prompts_that_are_too_long(job):
    write_rows("long.jsonl", [{"input": "short"}, {"input": "x" * 2000}, {"input": "brief"}])
    outcome = job.run("--prompt-data long.jsonl --no-apply-chat-template --save run")
    assert "dropped 1 of 3" in outcome.log
    assert "1 in long, left out" in Path("run/report.html").read_text()
    assert {row["prompt"] for row in read_samples("run", 1)} == {"short", "brief"}


def test_training_runs_for_whole_epochs(job):
    job.run("--num-epoch 1 --rollout-batch-size 6 --save run")
    assert len({row["prompt"] for step in (1, 2, 3) for row in read_samples("run", step)}) == 16
    assert seeded_metrics("run")[-1]["step"] == 3
