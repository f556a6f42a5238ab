"""Layouts, samples, and the comparison of a Megatron trainer with the torch trainer."""

from functools import cache

import numpy as np
import pytest
import torch

from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from relax_core import Prompt, Sample
from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.objective import StepLoss
from tiny_models import EOS_ID, VOCAB_SIZE
from trainer_ranks import RankedMegatron, gradient

TP = {"tensor_model_parallel_size": 2}
PP = {"pipeline_model_parallel_size": 2}
CP = {"context_parallel_size": 2}
EP = {"expert_model_parallel_size": 2}
SP = {"sequence_parallel": True}
SPLIT = {"use_distributed_optimizer": True}
FOUR = {"ranks": 4}

SGD = TrainerConfig(optimizer="sgd", lr=0.1, weight_decay=0.01, max_tokens_per_gpu=24)
# With a large epsilon, rounding in a gradient near zero does not become a whole step.
ADAM = TrainerConfig(lr=1e-2, adam_eps=1e-2, lr_warmup_iters=4, weight_decay=0.1, max_tokens_per_gpu=24)


def make_samples(prompts):
    random = np.random.default_rng(0)
    made = []
    for index, (prompt, length) in enumerate(zip(prompts, [1, 3, 50, 7, 12, 9, 20], strict=False)):
        sample = Sample.from_prompt(prompt, trajectory_id=index)
        sample.append_sampled(random.integers(0, VOCAB_SIZE, length), np.zeros(length), np.zeros(length))
        sample.loss_mask[len(prompt.tokens) :][3:5] = False
        sample.reward = 1.0
        for field, mean in (("advantages", 0), ("rollout_log_probs", -5), ("ref_log_probs", -5)):
            setattr(sample, field, (random.normal(mean, 1, len(sample.tokens)) * sample.loss_mask).astype(np.float32))
        made.append(sample)
    return made


def losses(samples):
    settings = ({"kl_loss_coef": 0.1}, {"advantage_estimator": "gspo", "entropy_coef": 0.1})
    return [StepLoss(samples, AlgorithmConfig(**each), 0.8) for each in settings]


SAMPLES = make_samples([Prompt(tokens=[5, EOS_ID, 7 + index // 2]) for index in range(7)])
GRPO, GSPO = losses(SAMPLES)


@cache
def spec_in(folder, device="cpu", dtype="float32"):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device=device, dtype=dtype))


def megatron(folder, config=ADAM, *, device="cpu", dtype="float32", **layout):
    return RankedMegatron(spec_in(folder, device, dtype), config, **layout)


def single(folder, config=ADAM, dtype="float32"):
    return TorchTrainer(Policy(spec_in(folder, dtype=dtype), trainable=True), config)


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.weights()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def worst_error(actual, expected):
    """Relative L2 of the worst tensor, so that a wrong norm or router cannot hide among the large matrices."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max(tensor.norm() for tensor in expected.values())
    return max(float((actual[name] - tensor).norm() / max(tensor.norm(), floor)) for name, tensor in expected.items())


def log_prob_error(ours, theirs, samples=SAMPLES, temperature=0.8):
    pairs = zip(ours.log_probs(samples, temperature), theirs.log_probs(samples, temperature), strict=True)
    return max(float(np.abs(actual - expected).max()) for actual, expected in pairs)


def compare(ours, theirs, samples=SAMPLES):
    """Assert that log-probs, gradients and the change of one step agree, and return the errors."""
    grpo, gspo = losses(samples)
    errors = {"log_probs": log_prob_error(ours, theirs, samples), "gradient": 0.0}
    # A lone sample leaves a replica, and some experts, with nothing to do.
    for some, loss in ((samples, grpo), (samples, gspo), (samples[:1], gspo)):
        (actual, totals), (expected, expected_totals) = ours.gradient(some, loss), gradient(theirs, some, loss)
        assert totals == pytest.approx(expected_totals, rel=1e-4, abs=1e-6)
        errors["gradient"] = max(errors["gradient"], worst_error(actual, expected))
    before = weights_of(theirs)
    assert ours.step(samples, gspo) == pytest.approx(theirs.step(samples, gspo), rel=1e-4, abs=1e-6)
    changes = [{name: tensor - before[name] for name, tensor in each.weights()} for each in (ours, theirs)]
    errors["change"] = worst_error(*changes)
    errors["log_probs"] = max(errors["log_probs"], log_prob_error(ours, theirs, samples))
    assert errors["log_probs"] < 1e-4, errors
    assert max(errors["gradient"], errors["change"]) < 1e-3, errors
    return errors
