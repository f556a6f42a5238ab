"""The settings of a job's prompts, rewards, filters and agents, as one config."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from relax_core import JobConfig, register_role
from relax_rollout.agents.config import AgentConfig
from relax_rollout.data.config import DataConfig
from relax_rollout.data.locations import EMPTY
from relax_rollout.filters import FilterConfig
from relax_rollout.genrm import GENRM
from relax_rollout.rewards.config import RewardConfig

register_role(GENRM)


class TaskConfig(DataConfig, RewardConfig, AgentConfig, FilterConfig, JobConfig):
    @classmethod
    def implied_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        makes_its_own_prompts = given.get("agent_env") or given.get("agent_command")
        return ({"prompt_data": EMPTY} if makes_its_own_prompts else {}) | super().implied_defaults(given)

    @property
    def used_without_an_agent(self) -> tuple[str, ...]:
        return ("rollout_max_context_len",) if self.is_offline else ()

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.trains and not self.prompt_data:
            raise ValueError("There is nothing to train on. Set prompt_data.")
        if self.dynamic_sampling and self.n_samples_per_prompt == 1:
            raise ValueError("dynamic_sampling would drop every group of one. Raise n_samples_per_prompt.")
        if (self.overlong_buffer_len or 0) > self.rollout_max_response_len:
            raise ValueError(
                f"overlong_buffer_len ({self.overlong_buffer_len}) is more than "
                f"rollout_max_response_len ({self.rollout_max_response_len})."
            )
        if self.partial_rollout and self.uses_agent:
            raise ValueError("partial_rollout cannot interrupt an agent's episode. Use --max-staleness alone.")
        return self
