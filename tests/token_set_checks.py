"""Samples with sampling masks and a teacher's top k, and their loss from transformers' whole logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from relax_core import AlgorithmConfig, Prompt, Sample, SamplingMask, StepLoss, TopLogProbs
from tiny_models import VOCAB_SIZE, reference_log_probs, shared_reference

TEMPERATURE, K = 0.8, 5


def distributions(folder, sample, temperature=TEMPERATURE):
    """[trained tokens, vocabulary]."""
    return reference_log_probs(shared_reference(folder), sample.tokens, temperature)[1][sample.loss_mask[1:]]


@torch.no_grad()
def samples_with_sets(teacher):
    """Two turns each, with a sampled token left untrained. Pairs begin alike, but with masks of their own."""
    random, made = np.random.default_rng(0), []
    for index, length in enumerate([1, 3, 30, 7, 9]):
        sample = Sample.from_prompt(Prompt(tokens=[5, 6, 7 + index // 2]), trajectory_id=index)
        for tokens in ([9], random.integers(2, VOCAB_SIZE, length).tolist()):
            sizes = random.choice([0, 1, 2, 6, 40], len(tokens))
            others = [random.permutation(np.setdiff1d(range(VOCAB_SIZE), token)) for token in tokens]
            sets = [[token, *rest][:size] for token, rest, size in zip(tokens, others, sizes, strict=True)]
            mask = SamplingMask.of(sets, -random.random(len(tokens)) * (sizes > 0))
            sample.append_sampled(tokens, random.normal(-3, 1, len(tokens)), [0] * len(tokens), sampling_mask=mask)
            sample.append_observed([11, 12])
        sample.loss_mask[8:9] = False
        sample.reward = 1.0
        for field, mean in (("advantages", 0), ("ref_log_probs", -5)):
            setattr(sample, field, (random.normal(mean, 1, len(sample.tokens)) * sample.loss_mask).astype(np.float32))
        log_probs, tokens = distributions(teacher, sample, 1.0).topk(K)
        sample.teacher_top_log_probs = TopLogProbs(sample.loss_mask.copy(), tokens.int().numpy(), log_probs.numpy())
        made.append(sample)
    return made


def within_masks(folder, sample):
    """The trained tokens' log-probs, after a softmax of the logits that their masks leave."""
    mask, whole = sample.sampling_mask, distributions(folder, sample)
    sets = np.split(mask.tokens, mask.sizes.cumsum()[:-1])
    allowed = torch.tensor(
        [
            [not len(sets[i]) or token in sets[i] for token in range(whole.shape[1])]
            for i in sample.loss_mask.nonzero()[0]
        ]
    )
    return whole.masked_fill(~allowed, -torch.inf).log_softmax(1)[range(len(whole)), sample.tokens[sample.loss_mask]]


def divergence(kind, student, teacher, k=K):
    """From two [tokens, vocabulary] of log-probs."""
    top = teacher.topk(k).indices
    p, q = (
        torch.cat([probs.gather(1, top), probs.scatter(1, top, 0).sum(1, keepdim=True)], 1)
        for probs in (student.double().exp(), teacher.double().exp())
    )
    pairs = {"reverse_kl": [(p, q)], "forward_kl": [(q, p)], "jsd": [(p, (p + q) / 2), (q, (p + q) / 2)]}[kind]
    return sum((a * (a / b).log()).sum(1) for a, b in pairs) / len(pairs)


def loss_of(samples, kind):
    """Its ratio is to the engine and is never clipped. With no `kind` there is no teacher."""
    teacher = {"opd_teacher_load": "it", "opd_log_prob_top_k": K, "opd_kl_type": kind, "opd_kl_coef": 2.0}
    config = AlgorithmConfig(
        use_rollout_logprobs=True,
        eps_clip=1e9,
        entropy_coef=0.1,
        kl_loss_coef=0.3,
        **{"kl_loss_type": "k2"} | (teacher if kind else {}),
    )
    return StepLoss(samples, config, TEMPERATURE)


def expected(folder, teacher, samples, kind):
    """The gradient and the value of `loss_of`."""
    model, total = shared_reference(folder), 0
    for sample in samples:
        trained, whole = sample.loss_mask, distributions(folder, sample)
        engine = torch.tensor((sample.rollout_log_probs - sample.sampling_mask.log_mass)[trained])
        loss = -torch.tensor(sample.advantages[trained]) * (within_masks(folder, sample) - engine).exp()
        to_reference = whole[range(len(whole)), sample.tokens[trained]] - torch.tensor(sample.ref_log_probs[trained])
        loss = loss + 0.3 * to_reference.square() / 2 + 0.1 * (whole.exp() * whole).sum(1)
        if kind:
            loss = loss + 2 * divergence(kind, whole, distributions(teacher, sample, 1.0).detach())
        total = total + loss.mean() / len(samples)
    model.zero_grad()
    total.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}, pytest.approx(total.item(), 1e-4)


@torch.no_grad()
def assert_log_probs_follow_masks(policy, folder, samples):
    for sample, found in zip(samples, policy.log_probs(samples, TEMPERATURE), strict=True):
        np.testing.assert_allclose(found[sample.loss_mask], within_masks(folder, sample), atol=1e-4)


@torch.no_grad()
def assert_gives_its_top_k(model, folder, samples, k=K):
    """The model must also ignore the samples' masks, as a teacher does."""
    samples = [*samples, replace(samples[0], loss_mask=np.zeros_like(samples[0].loss_mask))]
    for sample, log_probs, top in zip(samples, *model.top_log_probs(samples, 1.0, k), strict=True):
        whole = distributions(folder, sample, 1.0).numpy()
        assert top.scored.tolist() == sample.loss_mask.tolist()
        np.testing.assert_allclose(top.log_probs, -np.sort(-whole)[:, :k], atol=1e-4)
        np.testing.assert_allclose(top.log_probs, np.take_along_axis(whole, top.tokens, 1), atol=1e-4)
        sampled = whole[range(len(whole)), sample.tokens[sample.loss_mask]]
        np.testing.assert_allclose(log_probs[sample.loss_mask], sampled, atol=1e-4)
