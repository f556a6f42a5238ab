"""Prompt sources, rewards, filters and agents for RL post-training."""

from relax_rollout.agents import AgentConfig
from relax_rollout.data import Data, DataConfig, Source, load_data
from relax_rollout.filters import FilterConfig, build_filter
from relax_rollout.rewards import RewardConfig, Rewards

__all__ = [
    "AgentConfig",
    "Data",
    "DataConfig",
    "FilterConfig",
    "RewardConfig",
    "Rewards",
    "Source",
    "build_filter",
    "load_data",
]
