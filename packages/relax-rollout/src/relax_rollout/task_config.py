"""The settings of a job's prompts, rewards, filters and agents, as one config."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from relax_core import JobConfig, register_role
from relax_rollout.agents.config import VERIFIERS_SPLITS, AgentConfig
from relax_rollout.data.config import DataConfig
from relax_rollout.data.locations import EMPTY
from relax_rollout.filters import FilterConfig
from relax_rollout.genrm import GENRM
from relax_rollout.rewards.config import RewardConfig

register_role(GENRM)


class TaskConfig(DataConfig, RewardConfig, AgentConfig, FilterConfig, JobConfig):
    @classmethod
    def implied_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("verifiers_env"):
            return {"prompt_data": VERIFIERS_SPLITS["train"]} | super().implied_defaults(given)
        makes_its_own_prompts = given.get("agent_env") or given.get("agent_command") or given.get("openenv_url")
        return ({"prompt_data": EMPTY} if makes_its_own_prompts else {}) | super().implied_defaults(given)

    @property
    def used_without_an_agent(self) -> tuple[str, ...]:
        return ("rollout_max_context_len",) if self.is_offline else ()

    @property
    def mixes_sources(self) -> bool:
        return len(self.sources()) > 1

    @property
    def reward_weights(self) -> Mapping[str, float]:
        return {part.name: part.weight for part in self.reward_parts}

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
        self._check_verifiers()
        return self

    def _check_verifiers(self) -> None:
        for path in (*(source.path for source in self.sources()), *self.eval_prompt_data.values()):
            if path in VERIFIERS_SPLITS.values() and not self.verifiers_env:
                raise ValueError(f"{path} has the tasks of verifiers_env, which is not set.")
            if path not in VERIFIERS_SPLITS.values() and self.verifiers_env:
                raise ValueError(f"verifiers_env plays only {' and '.join(VERIFIERS_SPLITS.values())}, not {path}.")
        if self.verifiers_env and self.trains:
            train, held_out = VERIFIERS_SPLITS["train"], VERIFIERS_SPLITS["heldout"]
            if any(source.path == held_out for source in self.sources()):
                raise ValueError(f"prompt_data: {held_out} is for evaluation. Leave out /heldout.")
            if train in self.eval_prompt_data.values():
                raise ValueError(f"eval_prompt_data: {train} has the tasks that the run trains on. Write {held_out}.")
        if self.verifiers_env and self.system_prompt:
            raise ValueError("verifiers_env writes its own prompts. Set its taskset's system_prompt instead.")
