"""REINFORCE++ (Hu et al., 2025): PPO's loss with no critic, on advantages that are normalised over the whole step."""

from dataclasses import replace

from relax_core.algorithms.grpo import GRPO, centred_rewards

REINFORCE_PLUS_PLUS = replace(
    GRPO, advantage=lambda rewards, config: rewards, token_returns=True, defaults={"normalize_advantages": True}
)
REINFORCE_PLUS_PLUS_BASELINE = replace(
    GRPO, advantage=centred_rewards, defaults={"normalize_advantages": True, "kl_loss_type": "k2"}
)
