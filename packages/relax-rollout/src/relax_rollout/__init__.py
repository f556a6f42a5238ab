"""Prompt sources, rewards, filters and agents for RL post-training."""

from relax_core.episode import LimitReachedError
from relax_rollout.agents import AgentConfig
from relax_rollout.agents.custom import AgentModel
from relax_rollout.data import Data, DataConfig, Source, load_data
from relax_rollout.filters import FilterConfig, build_filter
from relax_rollout.rewards import RewardConfig, RewardPart, Rewards

__all__ = [
    "AgentConfig",
    "AgentModel",
    "Data",
    "DataConfig",
    "FilterConfig",
    "LimitReachedError",
    "RewardConfig",
    "RewardPart",
    "Rewards",
    "Source",
    "build_filter",
    "load_data",
]
