"""Commands in the manner of Relax's and slime's launch scripts."""

import shlex

import pytest

from relax_app.config import TrainConfig
from relax_app.foreign_flags import is_foreign
from relax_app.layering import compose, is_beyond_the_schema
from relax_core import InputError
from runkit import Layer, UsageError, parse_flags

JOB = "--hf-checkpoint model --prompt-data own.jsonl --rm-type math --rollout-batch-size 6 --n-samples-per-prompt 4"
SHAPE = "--swiglu --num-layers 3 --rotary-base 10000 --norm-epsilon 1e-6 --moe-layer-freq [1]*3 --no-rope-fusion"
BACKENDS = "--tensor-model-parallel-size 2 --rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.6"


def composed(flags):
    words = shlex.split(f"{JOB} {flags}")
    given = parse_flags(TrainConfig, words, prog="", description="", also_accepts=is_beyond_the_schema)
    return compose(given.config, Layer(given.values, "command line"))


OURS = f"{BACKENDS} --train-backend megatron --rollout-backend sglang"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            f"--actor-num-nodes 2 --actor-num-gpus-per-node 4 --colocate {SHAPE} {BACKENDS} --hidden-dropout 0.0",
            f"""--resource '{{"actor": [2, 4], "rollout": [2, 4]}}' --colocate {OURS}""",
        ),
        (
            f"--actor-num-gpus-per-node 2 --rollout-num-gpus 6 {BACKENDS}",
            f"""--resource '{{"actor": [1, 2], "rollout": [1, 6]}}' --hybrid {OURS}""",
        ),
        (
            f"""--resource '{{"actor": [1, 2], "rollout": [1, 2]}}' --megatron-to-hf-mode bridge {BACKENDS}""",
            f"""--resource '{{"actor": [1, 2], "rollout": [1, 2]}}' {OURS}""",
        ),
        ("--rollout-seed 7 --num-steps-per-rollout 3", "--seed 7 --global-batch-size 8"),
        ("--micro-batch-size 1 --use-dynamic-batch-size --max-tokens-per-gpu 99", "--max-tokens-per-gpu 99"),
        ("--use-tis --custom-tis-function-path slime.loss.icepop_function", "--use-tis --tis-mode mask"),
        ("--dynamic-sampling-filter-path slime.filters.check_reward_nonzero_std", "--dynamic-sampling"),
    ],
)
def test_foreign_flags_mean_what_ours_do(theirs, ours):
    assert composed(theirs) == composed(ours)


def test_foreign_flags_without_effect_are_each_named(caplog):
    assert composed(f"{SHAPE} --balance-data --use-clearml") == composed("")
    assert {word for word in SHAPE.split() if word.startswith("--")} | {"--balance-data", "--use-clearml"} <= set(
        caplog.text.split()
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            "--hidden-dropout 0.1 --fp16 --enable-mtp-training",
            ["--hidden-dropout can only be 0", "--fp16 has no", "--enable-mtp"],
        ),
        ("--never-heard-of 1 --lr 1 --nor-this", ["--never-heard-of", "--nor-this"]),
        ("--num-steps-per-rollout 5", ["does not divide 6 x 4"]),
        ("--num-steps-per-rollout 0", ["above 0"]),
        ("--rollout-seed 1 --seed 2", ["seed is 2"]),
        ("--actor-num-nodes 1", ["--colocate or --rollout-num-gpus"]),
        ("--balance-data --ref-load converted", ["--ref-load names a Megatron checkpoint"]),
        ("--wandb-key hunter2", ["WANDB_API_KEY"]),
    ],
)
def test_foreign_flags_that_would_change_the_training_are_all_refused(tmp_path, monkeypatch, flags, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "converted").mkdir()
    (tmp_path / "converted/latest_checkpointed_iteration.txt").touch()
    with pytest.raises((InputError, UsageError)) as refusal:
        composed(flags)
    assert [words for words in said if words not in str(refusal.value)] == []
    assert "hunter2" not in str(refusal.value)


def test_foreign_flags_are_read_from_a_file_too(tmp_path):
    (tmp_path / "job.yaml").write_text("rollout-seed: 3\nbalance_data: true\n")
    assert composed(f"--config {tmp_path}/job.yaml").seed == 3


def test_foreign_flags_hide_none_of_ours():
    assert not any(map(is_foreign, TrainConfig.model_fields))
