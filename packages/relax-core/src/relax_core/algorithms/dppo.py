"""DPPO (arXiv 2602.04879) with the binary total variation, and the squared log-ratio that prime-rl adds to it."""

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import centred_rewards
from relax_core.algorithms.interface import MAX_LOG_RATIO, Algorithm, LossInputs, TokenLoss


def divergence_mask_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    """The trust region bounds the change in a token's probability, and not its ratio. The result is [tokens]."""
    advantages, rise = inputs.advantages, inputs.log_probs.detach().exp() - inputs.old_log_probs.exp()
    masked = ((advantages > 0) & (rise > config.dppo_mask_high)) | ((advantages < 0) & (-rise > config.dppo_mask_low))
    gain = advantages.masked_fill(masked, 0) * inputs.log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    return TokenLoss(config.dppo_kl_coef * inputs.log_ratio.square() - gain, {"clip_fraction": masked.float()})


DPPO = Algorithm(
    advantage=centred_rewards,
    loss=divergence_mask_loss,
    ratio_to_engine=True,
    defaults={"calculate_per_token_loss": True},
)
