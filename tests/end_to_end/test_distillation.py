import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from end_to_end.jobs import assert_refused, column, weights
from runkit import read_samples
from tiny_models import EOS, load_reference, shared_reference

# exact_kl encodes its prompts without a template.
RAW = "--no-apply-chat-template"


@torch.no_grad()
def exact_kl(student, teacher):
    """The KL divergence at the first token after held-out prompts, summed over the vocabulary."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(teacher)(["ad 8:", "Cb 9:", "ab 9:", "Cd 8:"])["input_ids"])
    own, taught = (load_reference(model)(ids).logits[:, -1].log_softmax(-1) for model in (student, teacher))
    return (own.exp() * (own - taught)).sum(-1).mean().item()


def test_distillation_with_no_reward_moves_the_student_to_a_teacher_of_another_family(job, tiny_model):
    teacher, settings = tiny_model("qwen3", seed=1), Path("job.yaml")
    settings.write_text(settings.read_text().replace("custom_rm_path", "# custom_rm_path"))
    size = "--num-rollout 25 --rollout-batch-size 8 --n-samples-per-prompt 16 --rollout-max-response-len 1"
    job.run(f"--opd-teacher-load {teacher} --opd-only-reward {size} --lr 5e-3 {RAW} --save run --save-hf out")
    logged = column("run", "train/teacher_kl")
    assert logged[25] < 0.6 * logged[1]
    assert exact_kl("out", teacher) < 0.6 * exact_kl(tiny_model(), teacher)


@pytest.mark.parametrize("kind", ["reverse_kl", "forward_kl", "jsd"])
def test_top_k_distillation_moves_the_student_through_the_loss_alone(job, tiny_model, kind):
    teacher = tiny_model("qwen3", seed=1)
    size = "--num-rollout 15 --rollout-batch-size 8 --n-samples-per-prompt 1 --rollout-max-response-len 1"
    top_k = f"--opd-log-prob-top-k 32 --opd-kl-type {kind}"
    job.run(f"--opd-teacher-load {teacher} --opd-only-reward {top_k} {size} --lr 5e-3 {RAW} --save run --save-hf out")
    logged = column("run", "train/teacher_top_k_divergence")
    assert 0 < logged[15] < 0.5 * logged[1]
    assert {row["advantage"] for row in read_samples("run", 1)} == {0}
    assert exact_kl("out", teacher) < 0.6 * exact_kl(tiny_model(), teacher)


def test_top_k_distillation_refuses_what_it_cannot_do(job, tiny_model):
    teacher = f"--opd-teacher-load {tiny_model(seed=1)} --dry-run"
    assert_refused(job.attempt("--opd-log-prob-top-k 4 --dry-run"), "needs a teacher")
    assert_refused(job.attempt(f"{teacher} --opd-kl-type jsd"), "--opd-log-prob-top-k")
    assert_refused(job.attempt(f"{teacher} --opd-log-prob-top-k 5000"), "opd_log_prob_top_k is above")


@torch.no_grad()
def test_logged_kl_is_that_of_the_sampled_tokens(job, tiny_model):
    teacher, tokenizer = tiny_model("gpt2", seed=1), AutoTokenizer.from_pretrained(tiny_model())
    flags = "--num-rollout 1 --rollout-max-response-len 1 --rollout-temperature 0.5 --opd-kl-coef 2"
    job.run(f"--opd-teacher-load {teacher} --opd-only-reward {flags} --save run")
    differences = []
    for row in read_samples("run", 1):
        prompt, (token,) = torch.tensor([tokenizer.encode(row["prompt"])]), tokenizer.encode(row["response"] or EOS)
        own, taught = (shared_reference(model)(prompt).logits[0, -1] for model in (tiny_model(), teacher))
        differences.append(((own / 0.5).log_softmax(0) - taught.log_softmax(0))[token].item())
        assert row["advantage"] == pytest.approx(-2 * differences[-1], abs=1e-4)
    assert column("run", "train/teacher_kl")[1] == pytest.approx(sum(differences) / len(differences), abs=1e-4)


@pytest.mark.parametrize("estimator", ["gspo", "ppo"])
def test_teacher_adds_to_an_estimator(job, tiny_model, estimator):
    flags, teacher = f"--advantage-estimator {estimator}", f"--opd-teacher-load {tiny_model(seed=1)}"
    job.run(f"{flags} --save alone")
    job.run(f"{flags} {teacher} --opd-kl-coef 0 --save measured")
    job.run(f"{flags} {teacher} --save taught")
    assert weights("alone") == weights("measured") != weights("taught")


def test_teacher_that_cannot_read_the_samples_is_refused(job, tiny_model):
    other = shutil.copytree(tiny_model(), "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["hello"])
    tokenizer.save_pretrained(other)
    assert_refused(job.attempt("--opd-teacher-load other --dry-run"), "opd_teacher_load", "another vocabulary")
    short = tiny_model(max_position_embeddings=6)
    assert_refused(job.attempt(f"--opd-teacher-load {short} --dry-run"), "opd_teacher_load", "6 tokens")
    assert_refused(job.attempt("--use-opd --dry-run"), "--opd-teacher-load")
