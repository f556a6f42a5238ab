"""PPO (Schulman et al., 2017), with a critic and generalised advantage estimation (Schulman et al., 2016)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import token_ratio_loss
from relax_core.algorithms.interface import Algorithm, TokenLoss
from relax_core.sample import Floats

if TYPE_CHECKING:
    from torch import Tensor


def generalised_advantages(rewards: Floats, values: Floats, config: AlgorithmConfig) -> Floats:
    """All are [tokens], those sampled in one trajectory. The value after the last token is 0."""
    errors = rewards + config.gamma * np.append(values[1:], 0) - values
    return discounted_sums(errors, config.gamma * config.lambd)


def discounted_sums(terms: Floats, decay: float) -> Floats:
    """For each of [tokens], its term plus the decayed terms after it."""
    later, backwards = 0.0, []
    for term in terms[::-1].tolist():
        backwards.append(later := term + decay * later)
    return np.array(backwards[::-1], dtype=np.float32)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, config: AlgorithmConfig) -> TokenLoss:
    """The larger squared error, of the value or of its clipped move from the old one. All are [tokens]."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - config.value_clip, old_values + config.value_clip) - returns).square()
    return TokenLoss(clipped.where(clipped > plain, plain), {"clip_fraction": (clipped > plain).float()})


PPO = Algorithm(
    advantage=lambda rewards, config: rewards,
    loss=token_ratio_loss,
    needs=["values"],
    skip_zero_advantage=True,
    defaults={"normalize_advantages": True},
)
