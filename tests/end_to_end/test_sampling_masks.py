"""--keep-sampling-mask through the app."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from end_to_end.jobs import assert_refused, checkpoint_file, column, weights
from relax_backends.trainer.checkpoint import Checkpoint
from runkit import read_config, read_samples
from tiny_models import EOS, load_reference

AGENT = """
async def generate(args, sample, sampling_params, model):
    from copy import deepcopy
    await model.generate(sample, {"max_new_tokens": 2})
    other = deepcopy(sample)
    for branch, text in ((sample, "so"), (other, "but")):
        await model.observe(branch, text)
        await model.generate(branch, {"max_new_tokens": 2})
    return [other, sample]
"""


def test_sampling_mask_is_the_default_and_gives_the_samplers_policy_gradient(job, tiny_model):
    flags = "--num-rollout 1 --rollout-max-response-len 1 --rollout-top-p 0.7 --rollout-top-k 9"
    job.run(f"{flags} --rollout-temperature 1.5 --optimizer sgd --lr 1 --weight-decay 0 --clip-grad 1e6 --save run")
    model, tokenizer = load_reference(tiny_model()), AutoTokenizer.from_pretrained(tiny_model())
    for row in (rows := read_samples("run", 1)):
        (token,) = tokenizer.encode(row["response"] or EOS)
        logits = model(torch.tensor([tokenizer.encode(row["prompt"])])).logits[:, -1] / 1.5
        log_probs = TopPLogitsWarper(0.7)(None, TopKLogitsWarper(9)(None, logits)).log_softmax(1)
        (row["advantage"] * log_probs[0, token] / len(rows)).backward()
    trained = dict(Checkpoint(checkpoint_file("run").parent).weights())
    for name, weight in model.named_parameters():
        assert (trained[name] - weight - weight.grad).norm() < 1e-3 * weight.grad.norm(), name
    assert column("run", "train/logprob_gap")[1] < 1e-5


@pytest.mark.parametrize(
    "flags",
    [
        "--global-batch-size 4 --use-tis --lr 0",
        "--partial-rollout --over-sampling-batch-size 4 --max-staleness 2 --num-rollout 3 --lr 0"
        " --rollout-max-response-len 30 --rollout-stop a b c d e f g h",
        "--custom-generate-function-path agent.py:generate --rollout-max-response-len 8 --lr 0",
    ],
    ids=["updates", "partial", "branches"],
)
def test_sampling_mask_is_the_same_for_engine_and_trainer_and_not_in_the_kl(job, flags):
    Path("agent.py").write_text(AGENT)
    job.run(f"--rollout-top-p 0.9 --use-kl-loss --kl-loss-type k2 --kl-loss-coef 0.1 {flags} --save run")
    assert max(column("run", "train/logprob_gap").values()) < 1e-5
    assert max(column("run", "train/kl").values()) < 1e-9
    assert any(column("run", "train/staleness").values()) == ("--partial-rollout" in flags)
    for weight in column("run", "train/tis_weight").values():
        assert weight == pytest.approx(1, abs=1e-5)


def test_sampling_mask_stays_off_in_a_run_from_before_it(job):
    job.run("--rollout-top-k 3 --save masked")
    job.run("--rollout-top-k 3 --no-keep-sampling-mask --save whole")
    job.run("--rollout-top-k 3 --no-keep-sampling-mask --num-rollout 1 --save old")
    for stored in Path("old").rglob("config.yaml"):
        stored.write_text(re.sub(r"(?m)^keep_sampling_mask.*\n", "", stored.read_text()))
    assert "keep_sampling_mask" not in read_config(Path("old/config.yaml")).values
    job.load("old --num-rollout 2")
    assert weights("old") == weights("whole") != weights("masked")
    job.load("old --num-rollout 3")
    assert read_config(Path("old/config.yaml")).values["keep_sampling_mask"] is False


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--rollout-top-p"),
        ("--rollout-top-k 1", "no gradient"),
        ("--rollout-top-k 3000", "at most 2048"),
        ("--rollout-top-k 5 --rollout-backend sglang --sglang-engine-kinds regular regular", "router"),
    ],
)
def test_sampling_mask_that_cannot_be_kept_is_refused_only_if_chosen(job, flags, cause):
    assert_refused(job.attempt(f"{flags} --keep-sampling-mask --dry-run"), "keep_sampling_mask", cause)
    job.run(f"{flags} --dry-run")
