"""What an algorithm is made of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.sample import Sample, Status

if TYPE_CHECKING:
    from torch import Tensor

# Log-ratios are clamped here, far beyond any clip. An infinite ratio would turn even a zero gradient into NaN.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True, kw_only=True)
class GroupInputs:
    """The scored trajectories of one group, in the order of their rewards. Every tensor is [trajectories]."""

    id: int
    samples: Sequence[Sample]
    """One for each trajectory: of several branches, the last."""
    lengths: Tensor
    """The sampled tokens of all its branches, in float64."""
    truncated: Tensor
    reward_parts: Mapping[str, Tensor]
    """Before weighting, in float64. NaN where a part did not score the trajectory."""
    reward_weights: Mapping[str, float]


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
    samples: Sequence[Sample] = ()
    """Those that `sample_index` counts."""

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old_log_probs

    @property
    def group_ids(self) -> Tensor:
        return self.per_token([sample.group_id for sample in self.samples])

    @property
    def lengths(self) -> Tensor:
        """How many tokens each token's sample has."""
        return self.per_token([sample.response_length for sample in self.samples])

    @property
    def truncated(self) -> Tensor:
        return self.per_token([sample.status is Status.TRUNCATED for sample in self.samples])

    def per_token(self, values: Sequence[float]) -> Tensor:
        """From one number for each of `samples` to one for each token."""
        import torch

        return torch.tensor(values).to(self.sample_index.device, non_blocking=True)[self.sample_index]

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
    advantage: Callable[[Tensor, AlgorithmConfig], Tensor] | Callable[[Tensor, AlgorithmConfig, GroupInputs], Tensor]
    """From one group's rewards to its advantages, both [trajectories]. It gets a third argument if it requires one."""
    loss: Callable[[LossInputs, AlgorithmConfig], TokenLoss]
    needs: Collection[Literal["ref_log_probs", "values"]] = ()
    """Fields that the loss reads whatever the settings, such as `ref_log_probs`. Their roles are started.

    With `values`, what `advantage` returns is the reward of a trajectory's last token, from which GAE works back.
    """
    skip_zero_advantage: bool = False
    """Whether `loss` has no gradient where the advantage is 0, so that such samples need no forward pass."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that hold unless the user gives others."""
    token_returns: bool = False
    """What `advantage` returns is the last token's reward, and a token's advantage is its discounted return."""
    ratio_to_engine: bool = False
    """The old policy is always the engine's, as under --use-rollout-logprobs."""

    @property
    def takes_group(self) -> bool:
        """Whether `advantage` cannot be called with the rewards and the config alone."""
        try:
            inspect.signature(self.advantage).bind(None, None)
        except TypeError:
            return True
        return False
