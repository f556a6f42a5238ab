"""Prompt sources, rewards and filters for RL post-training."""

from relax_rollout.data import Data, DataConfig, Source, load_data
from relax_rollout.filters import FilterConfig, build_filter
from relax_rollout.rewards import RewardConfig, Rewards

__all__ = ["Data", "DataConfig", "FilterConfig", "RewardConfig", "Rewards", "Source", "build_filter", "load_data"]
