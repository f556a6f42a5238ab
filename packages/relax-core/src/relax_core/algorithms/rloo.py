"""RLOO (Ahmadian et al., 2024, "Back to Basics")."""

from __future__ import annotations

from typing import TYPE_CHECKING

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import centred_rewards
from relax_core.algorithms.interface import Algorithm, LossInputs, TokenLoss

if TYPE_CHECKING:
    from torch import Tensor


def leave_one_out(rewards: Tensor, config: AlgorithmConfig) -> Tensor:
    """Each reward less the mean of the others, or 0 if there are none. Input and result are [trajectories]."""
    return centred_rewards(rewards, config) * len(rewards) / max(1, len(rewards) - 1)


def reinforce_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    return TokenLoss(-inputs.advantages * inputs.log_probs)


# The paper treats a whole response as one action, so its tokens' log-probs are summed and not averaged.
RLOO = Algorithm(
    advantage=leave_one_out, loss=reinforce_loss, skip_zero_advantage=True, defaults={"loss_aggregation": "constant"}
)
