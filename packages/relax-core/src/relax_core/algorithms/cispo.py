"""CISPO (MiniMax, 2025, "MiniMax-M1")."""

from dataclasses import replace

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import GRPO
from relax_core.algorithms.interface import MAX_LOG_RATIO, LossInputs, TokenLoss


def clipped_weight_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    """REINFORCE with a clipped importance weight, so that every token keeps a gradient. The result is [tokens]."""
    ratio = inputs.log_ratio.detach().clamp(max=MAX_LOG_RATIO).exp()
    weight = ratio.clamp(*config.clip_range)
    return TokenLoss(-weight * inputs.advantages * inputs.log_probs, {"clip_fraction": (weight != ratio).float()})


# The paper sets no lower bound. The upper one, a weight of 5, is within the range that ScaleRL found to work alike.
CISPO = replace(
    GRPO, loss=clipped_weight_loss, defaults={"eps_clip": 1.0, "eps_clip_high": 4.0, "calculate_per_token_loss": True}
)
