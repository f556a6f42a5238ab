"""The trainer's packed gradient, and that of transformers run on one sequence at a time."""

from pathlib import Path

import numpy as np
import torch

from relax_backends import TorchTrainer, TrainerConfig
from tiny_models import reference_log_probs, shared_reference


class Weighted:
    """Every token has a weight of its own, so a log-prob in the wrong place changes the gradient."""

    def __init__(self, samples, temperature=0.7, on_log_probs=1.0, on_entropy=0.3):
        random = np.random.default_rng(0)
        self.weights = {sample: random.normal(size=sample.response_length) for sample in samples}
        self.temperature, self.coefficients = temperature, (on_log_probs, on_entropy)

    def __call__(self, samples, log_probs, entropy):
        weights = torch.tensor(np.concatenate([self.weights[sample] for sample in samples])).to(log_probs)
        terms = zip(self.coefficients, (log_probs, entropy), strict=True)
        return sum(scale * (weights * values).sum() for scale, values in terms if scale), {}


def reference_gradient(spec, samples, loss):
    model = shared_reference(Path(spec.name))
    model.zero_grad()
    for sample in samples:
        log_probs, distributions = reference_log_probs(model, sample.tokens, loss.temperature)
        entropy = -(distributions.exp() * distributions).sum(-1)
        loss([sample], log_probs[sample.loss_mask[1:]], entropy[sample.loss_mask[1:]])[0].backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def packed_gradient(policy, samples, loss, **settings):
    TorchTrainer(policy, TrainerConfig(**settings)).backward(samples, loss)
    gradient = {name: master.grad.cpu() for name, master in policy.masters.items()}
    for master in policy.masters.values():
        master.grad = None
    return gradient


def assert_same_gradient(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() < tolerance * gradient.norm(), name
