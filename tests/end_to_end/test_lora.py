from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from end_to_end.jobs import assert_refused, checkpoint_file, column, seeded_metrics, weights
from tiny_models import load_reference, reference_log_probs

LORA = "--lora-rank 4 --lr 1e-2"
EVALUATED = "--eval-prompt-data heldout heldout.jsonl"


def test_lora_learns_and_its_checkpoint_scores_the_same_later(job):
    job.run(
        f"{LORA} {EVALUATED} --custom-rm-path my_rewards.py:digits --num-rollout 20 --rollout-batch-size 4 "
        "--n-samples-per-prompt 8 --save run"
    )
    scores = column("run", "eval/heldout")
    assert scores[20] > scores[0] + 0.5
    assert max(column("run", "train/logprob_gap").values()) < 1e-4
    assert all(".lora_" in name for name in load_file(checkpoint_file("run")))
    job.load("run --eval-only --save later")
    assert list(column("later", "eval/heldout").values()) == [scores[20]]


def test_lora_resumes_exactly_and_only_with_its_own_settings(job):
    job.run(f"{LORA} --num-rollout 4 --save unbroken")
    job.run(f"{LORA} --save run")
    for flags in ("--lora-rank 2", "--lora-alpha 3", "--lora-target-modules q_proj", "--lora-rank 0"):
        assert_refused(job.command(f"--load run --num-rollout 4 {flags}"), "lora")
    job.load("run --num-rollout 4")
    assert weights("run") == weights("unbroken")
    assert seeded_metrics("run") == seeded_metrics("unbroken")


def test_lora_kl_term_is_that_against_a_second_copy_of_the_base(job, tiny_model):
    Path("copy").mkdir()
    for file in tiny_model().iterdir():
        Path("copy", file.name).write_bytes(file.read_bytes())
    flags = f"{LORA} --use-kl-loss --kl-loss-coef 0.1 --num-rollout 4"
    job.run(f"{flags} --save shared")
    job.run(f"{flags} --ref-load copy --save apart")
    divergence = column("shared", "train/kl")
    assert divergence[1] == pytest.approx(0, abs=1e-6)
    assert divergence[4] > 1e-3
    assert divergence == pytest.approx(column("apart", "train/kl"), abs=1e-6)


def test_lora_exports_agree_and_each_replaces_the_other(job, tiny_model):
    def log_probs(model):
        return reference_log_probs(model, [5, 17, 40, 8, 61])[0].detach()

    job.run(f"{LORA} --save run --save-hf out")
    adapted = log_probs(AutoPeftModelForCausalLM.from_pretrained("out"))
    assert not torch.allclose(adapted, log_probs(load_reference(tiny_model())), atol=0.01)
    job.load("run --export-only --lora-export merged --save-hf out --overwrite")
    assert not list(Path("out").glob("adapter*"))
    torch.testing.assert_close(log_probs(load_reference("out")), adapted, atol=1e-4, rtol=0)
    job.load("run --export-only --lora-export adapter --save-hf out --overwrite")
    assert not [*Path("out").glob("model*"), *Path("out").glob("config.json")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--lora-alpha 8", "--lora-rank"), ("--lora-rank 4 --lora-target-modules q_proj vproj", "mean 'v_proj'")],
)
def test_lora_mistakes_are_found_by_a_dry_run(job, flags, cause):
    assert_refused(job.attempt(f"{flags} --dry-run"), cause)
