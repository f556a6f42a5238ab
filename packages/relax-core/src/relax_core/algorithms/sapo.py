"""SAPO (Gao et al., 2025, "Soft Adaptive Policy Optimization")."""

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import group_advantage
from relax_core.algorithms.interface import MAX_LOG_RATIO, Algorithm, LossInputs, TokenLoss


def soft_gate_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    """A sigmoid of the ratio, with slope 1 at ratio 1, takes the place of the clip. The result is [tokens]."""
    advantages = inputs.advantages
    tau = advantages.new_full(advantages.shape, config.sapo_tau_neg).masked_fill(advantages > 0, config.sapo_tau_pos)
    ratio = inputs.log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    return TokenLoss(-advantages * (4 / tau) * (tau * (ratio - 1)).sigmoid())


SAPO = Algorithm(advantage=group_advantage, loss=soft_gate_loss, skip_zero_advantage=True)
