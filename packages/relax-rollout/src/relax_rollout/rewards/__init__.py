"""Score samples with a built-in reward, a reward server or the user's own function."""

from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.scorer import Rewards

__all__ = ["RewardConfig", "Rewards"]
