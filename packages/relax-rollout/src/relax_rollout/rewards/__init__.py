"""Score samples with a built-in reward, a reward server, a judge, the user's own function or a sum of them."""

from relax_rollout.rewards.config import RewardConfig, RewardPart
from relax_rollout.rewards.scorer import Rewards

__all__ = ["RewardConfig", "RewardPart", "Rewards"]
