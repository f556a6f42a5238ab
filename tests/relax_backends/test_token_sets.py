"""Sampling masks and top-k distillation in the torch trainers, against transformers' whole logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gradients import Weighted, assert_same_gradient, packed_gradient, reference_gradient
from relax_backends import LoraConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.kernels.reference import Kernels
from relax_backends.trainer import head, plain_head
from relax_backends.trainer.forward import TorchForward
from relax_core import RunError, TokenSets, set_log_mass
from relax_core.algorithms.distillation import teacher_divergence
from tiny_models import VOCAB_SIZE
from token_set_checks import (
    TEMPERATURE,
    K,
    assert_gives_its_top_k,
    assert_log_probs_follow_masks,
    divergence,
    expected,
    loss_of,
    samples_with_sets,
)
from trainer_ranks import RankedTrainer, gradient


@pytest.fixture
def teacher(tiny_model):
    return tiny_model("qwen3", seed=1)


@pytest.fixture
def samples(teacher):
    return samples_with_sets(teacher)


@pytest.fixture
def small_chunks(monkeypatch):
    """More chunks than are kept, so that some are recomputed."""
    for module in (head, plain_head):
        monkeypatch.setattr(module, "chunk_rows", lambda *_: 7)


# Gemma 2 caps its logits. GPT-2 takes the plain path, and so does Phi, whose head has a bias.
@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", None), ("llama", "reverse_kl"), ("gemma2", "forward_kl"), ("gpt2", "jsd"), ("phi", "reverse_kl")],
)
@pytest.mark.usefixtures("small_chunks")
def test_token_sets_give_the_whole_logits_loss_in_any_micro_batches(
    tiny_model, spec_of, teacher, samples, device, family, kind
):
    folder, policy = tiny_model(family), Policy(spec_of(family, device=device), trainable=True)
    wanted, value = expected(folder, teacher, samples, kind)
    for settings in ({}, {"micro_batch_size": 1}, {"max_tokens_per_gpu": 24}):
        trainer = TorchTrainer(policy, TrainerConfig(**settings))
        found, totals = gradient(trainer, samples, loss_of(samples, kind))
        assert totals["loss"] == value
        # A bias of the keys has no gradient but rounding.
        for name in [name for name in wanted if wanted[name].norm() > 1e-6]:
            assert (found[name] - wanted[name]).norm() < 1e-3 * wanted[name].norm(), name
    assert_log_probs_follow_masks(trainer, folder, samples)
    assert_gives_its_top_k(TorchForward(policy, TrainerConfig(max_tokens_per_gpu=24)), folder, samples)


def test_token_sets_under_fsdp(tiny_model, spec_of, teacher, samples):
    trainer = RankedTrainer(spec_of(), TrainerConfig(micro_batch_size=2))
    for some in (samples, samples[:1]):  # A lone sample leaves one rank with nothing.
        loss, (wanted, value) = loss_of(some, "jsd"), expected(tiny_model(), teacher, some, "jsd")
        pieces = trainer.each(lambda own, some=some, loss=loss: gradient(own, some, loss))
        assert_same_gradient({name: torch.cat([rows[name] for rows, _ in pieces]) for name in wanted}, wanted, 1e-3)
        assert [totals["loss"] for _, totals in pieces] == [value] * 2
        assert_log_probs_follow_masks(trainer, tiny_model(), some)


def test_token_sets_leave_frozen_models_and_other_losses_the_whole_vocabulary(spec_of, samples):
    unmasked = [replace(sample, sampling_mask=None) for sample in samples]
    frozen = TorchForward(Policy(spec_of()), TrainerConfig())
    adapted = replace(spec_of(), lora=LoraConfig(lora_rank=2))
    for model in (frozen, TorchTrainer(Policy(adapted, trainable=True), TrainerConfig()).base()):
        found, whole = model.log_probs(samples, TEMPERATURE), frozen.log_probs(unmasked, TEMPERATURE)
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(whole), atol=1e-5)
    own = Weighted(samples)
    found = packed_gradient(Policy(spec_of(), trainable=True), samples, own)
    assert_same_gradient(found, reference_gradient(spec_of(), samples, own))


def test_token_sets_that_a_trainer_ignores_stop_the_step(samples):
    zeros = torch.zeros(samples[0].response_length)
    for kind, setting in ((None, "keep_sampling_mask"), ("jsd", "opd_log_prob_top_k")):
        with pytest.raises(RunError, match=f"{setting} needs a trainer that scores"):
            loss_of(samples, kind)(samples[:1], zeros, zeros)


def test_token_sets_keep_a_confident_tokens_gradient_in_bfloat16():
    """It is 1 - 0.9991, and bfloat16 would round the second term to 1."""
    logits = torch.tensor([[7.0, 0.0, -1.0]], dtype=torch.bfloat16, requires_grad=True)
    sets = TokenSets(np.array([0, 0]), np.array([0, 1]))
    identity, target = torch.eye(3, dtype=torch.bfloat16), torch.tensor([0])
    (log_probs, _, of_sets), _ = head.score_hidden(Kernels(), logits, identity, target, 1.0, extra=sets)
    (log_probs - set_log_mass(sets, of_sets, 1)).backward()
    other = torch.tensor(-7.0).sigmoid().item()
    assert logits.grad[0].tolist() == pytest.approx([other, -other, 0], rel=0.01, abs=1e-6)


@pytest.mark.parametrize("kind", ["reverse_kl", "forward_kl", "jsd"])
def test_token_sets_divergence_holds_with_no_rest_and_with_a_token_that_the_policy_lacks(samples, kind):
    def found(student, teacher, k):
        log_probs, tokens = teacher.topk(k)
        top = replace(samples[0].teacher_top_log_probs, tokens=tokens.numpy(), log_probs=log_probs.numpy())
        return teacher_divergence([replace(samples[0], teacher_top_log_probs=top)], student.gather(1, tokens), kind)

    student, teacher = torch.randn(2, 2, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).log_softmax(2)
    student.requires_grad_()
    everything = found(student, teacher, VOCAB_SIZE)
    assert everything.tolist() == pytest.approx(divergence(kind, student, teacher, VOCAB_SIZE - 1).tolist(), 1e-4)
    assert torch.autograd.grad(everything.sum(), student)[0].isfinite().all()
    lacking = student.scatter(1, teacher.topk(K).indices[:, -1:], -torch.inf).log_softmax(1)
    assert found(lacking, teacher, K).tolist() == pytest.approx(
        divergence(kind, lacking, teacher, K - 1).tolist(), 1e-3
    )
