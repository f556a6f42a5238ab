"""What an algorithm is made of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from relax_core.algorithms.config import AlgorithmConfig

if TYPE_CHECKING:
    from torch import Tensor

# Log-ratios are clamped here, far beyond any clip. An infinite ratio would turn even a zero gradient into NaN.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """The trained tokens of some whole samples, laid end to end. Every tensor is [tokens]."""

    log_probs: Tensor
    """Only this and `entropy` have gradients."""
    old_log_probs: Tensor
    rollout_log_probs: Tensor
    ref_log_probs: Tensor | None
    entropy: Tensor
    advantages: Tensor
    sample_index: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old_log_probs

    def sample_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over its own sample."""
        zeros = values.new_zeros(values.shape)
        sums = zeros.index_add(0, self.sample_index, values)
        counts = zeros.index_add(0, self.sample_index, zeros + 1)
        return sums[self.sample_index] / counts[self.sample_index]


@dataclass(frozen=True)
class TokenLoss:
    """A loss and its diagnostics, each [tokens]. A diagnostic's mean is logged as `train/NAME`."""

    loss: Tensor
    diagnostics: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    advantage: Callable[[Tensor, AlgorithmConfig], Tensor]
    """From one group's rewards to its advantages, both [trajectories]."""
    loss: Callable[[LossInputs, AlgorithmConfig], TokenLoss]
    needs: Collection[Literal["ref_log_probs", "values"]] = ()
    """Fields that the loss reads whatever the settings, such as `ref_log_probs`. Their roles are started.

    With `values`, what `advantage` returns is the reward of a trajectory's last token, from which GAE works back.
    """
    skip_zero_advantage: bool = False
    """Whether `loss` has no gradient where the advantage is 0, so that such samples need no forward pass."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that hold unless the user gives others."""
