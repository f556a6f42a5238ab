"""Distributions over actions, given a network's outputs [..., size]. Noise is an argument, so draws compile."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from gsp_agents.environment import Array, Spec
from gsp_agents.learners.learner import chosen, masked

_HALF_LOG_TAU = math.log(math.tau) / 2
_LOG_STD_RANGE = (-5.0, 2.0)


class Distribution(Protocol):
    size: int

    def noise(self, rng: Generator, rows: int) -> Array: ...

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor: ...

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log-probability."""


class Categorical:
    def __init__(self, size: int) -> None:
        self.size = size

    def noise(self, rng: Generator, rows: int) -> Array:
        """Gumbel noise: the largest of the logits plus this is a draw from their softmax."""
        noise: Array = -np.log(rng.standard_exponential((rows, self.size), np.float32) + np.finfo(np.float32).tiny)
        return noise

    def log_probs(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return masked(outputs, mask).log_softmax(dim=-1)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return masked(outputs, mask).argmax(dim=-1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.log_probs(outputs, mask)
        action = (log_probs + noise).argmax(dim=-1)
        return action, chosen(log_probs, action)

    def log_prob_and_entropy(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.log_probs(outputs, mask)
        return chosen(log_probs, action), -(log_probs.exp() * log_probs).sum(dim=-1)


class MultiCategorical:
    """An independent choice for each entry. An entry is the middle of its choice's share of -1 to 1."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._counts, self.size = list(counts), sum(counts)
        self._each = Categorical(self.size)

    def noise(self, rng: Generator, rows: int) -> Array:
        return self._each.noise(rng, rows)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        parts = outputs.split(self._counts, dim=-1)
        return torch.stack([(2 * part.argmax(dim=-1) + 1) / part.shape[-1] - 1 for part in parts], dim=-1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        action = self.mode(outputs + noise, None)
        return action, self.log_prob_and_entropy(outputs, None, action)[0]

    def log_prob_and_entropy(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        entries = [
            self._each.log_prob_and_entropy(part, None, ((entry + 1) * (part.shape[-1] / 2)).long())
            for part, entry in zip(outputs.split(self._counts, dim=-1), action.unbind(dim=-1), strict=True)
        ]
        log_prob, entropy = (torch.stack(terms).sum(dim=0) for terms in zip(*entries, strict=True))
        return log_prob, entropy


class Gaussian:
    """The outputs are means, then the logarithms of deviations. The task clips a draw to its bounds."""

    def __init__(self, actions: int) -> None:
        self._actions, self.size = actions, 2 * actions

    def noise(self, rng: Generator, rows: int) -> Array:
        return rng.standard_normal((rows, self._actions), np.float32)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return outputs[..., : self._actions].clamp(-1, 1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._parameters(outputs)
        return mean + log_std.exp() * noise, _normal_log_prob(noise, log_std)

    def log_prob_and_entropy(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._parameters(outputs)
        entropy = (log_std + (_HALF_LOG_TAU + 0.5)).sum(dim=-1)
        return _normal_log_prob((action - mean) * (-log_std).exp(), log_std), entropy

    def _parameters(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.split(self._actions, dim=-1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)


class SquashedGaussian:
    """The tanh of a Gaussian draw."""

    def __init__(self, actions: int) -> None:
        self._actions, self._gaussian, self.size = actions, Gaussian(actions), 2 * actions

    def noise(self, rng: Generator, rows: int) -> Array:
        return self._gaussian.noise(rng, rows)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return outputs[..., : self._actions].tanh()

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        drawn, log_prob = self._gaussian.sample(outputs, None, noise)
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        size = drawn.abs()
        log_slope = 2 * (math.log(2) - size - ((-2 * size).exp() + 1).log())
        return drawn.tanh(), log_prob - log_slope.sum(dim=-1)


def _normal_log_prob(deviations: Tensor, log_std: Tensor) -> Tensor:
    return -(deviations.square() / 2 + log_std + _HALF_LOG_TAU).sum(dim=-1)


def distribution_for(spec: Spec) -> Categorical | MultiCategorical | Gaussian:
    if spec.action_count:
        return Categorical(spec.action_count)
    return MultiCategorical([count for _, count in spec.choices]) if spec.choices else Gaussian(len(spec.action_low))
