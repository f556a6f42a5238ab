"""GRPO (Shao et al., 2024, "DeepSeekMath")."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.interface import MAX_LOG_RATIO, Algorithm, LossInputs, TokenLoss

if TYPE_CHECKING:
    from torch import Tensor


def centred_rewards(rewards: Tensor, config: AlgorithmConfig) -> Tensor:
    """Each reward less the group's mean. Input and result are [trajectories]."""
    # Measured from the first reward, equal rewards give exactly 0, which rounding in the mean would not.
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()


def group_advantage(rewards: Tensor, config: AlgorithmConfig) -> Tensor:
    """Each reward's distance from the group's mean, in standard deviations. Input and result are [trajectories]."""
    centred = centred_rewards(rewards, config)
    if config.disable_grpo_std_normalization or len(rewards) == 1:
        return centred
    return centred / ((rewards - rewards[0]).std() + 1e-6)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> TokenLoss:
    """PPO's objective (Schulman et al., 2017), with the dual clip of Ye et al. (2020). All are [tokens]."""
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(*config.clip_range)
    loss = clipped.where(clipped > unclipped, unclipped)
    if config.eps_clip_c is not None:
        loss = loss.minimum(-advantages * config.eps_clip_c).where(advantages < 0, loss)
    return TokenLoss(loss, {"clip_fraction": (loss != unclipped).float()})


def token_ratio_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    return clipped_surrogate(inputs.log_ratio, inputs.advantages, config)


GRPO = Algorithm(advantage=group_advantage, loss=token_ratio_loss, skip_zero_advantage=True)
