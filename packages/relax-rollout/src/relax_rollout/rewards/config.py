"""The reward settings."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from relax_core import Settings
from relax_rollout.data.locations import absolute_function, local_path
from relax_rollout.data.row import first_repeated
from relax_rollout.rewards.judge_config import JudgeConfig


class RewardPart(Settings):
    """One term of a weighted sum."""

    name: str = Field(pattern=r"^[\w.-]+$")
    """It is logged as rollout/reward/NAME, before weighting."""
    weight: float = 1.0
    rm_type: str | None = None
    custom_rm_path: str | None = None

    @model_validator(mode="after")
    def _one_reward(self) -> Self:
        if bool(self.rm_type) == bool(self.custom_rm_path):
            raise ValueError(f"the part '{self.name}' needs either rm_type or custom_rm_path.")
        return self


class RewardConfig(JudgeConfig):
    """Rewards"""

    rm_type: str | None = None
    """A built-in reward: math, gsm8k, deepscaler, dapo, multiple_choice, f1, remote_rm or genrm. With the prefix
    boxed_, only the response's last box is graded."""

    custom_rm_path: str | None = None
    """Your own reward, as package.module.function or file.py:function. It takes (args, sample) or (sample), or is
    written for verl or TRL."""

    reward_parts: list[RewardPart] = Field(default=[])
    """Several rewards to add up by weight, each with a name, a weight, and an rm_type or a custom_rm_path."""

    group_rm: bool = False
    """Call your reward once a group, with a list of samples. It returns a list of the same length."""

    reward_key: str | None = None
    """The entry to train on when a reward returns a dict. By default 'score', then 'reward'."""

    rm_url: str | None = None
    """Where remote_rm posts the prompt, response and label."""

    reward_timeout: float = Field(default=30.0, gt=0)
    """Seconds that one reward call may take, not counting queueing or worker start-up. The judge has no limit."""

    reward_workers: int | None = Field(default=None, ge=1)
    """The most reward worker processes, started as needed. By default one a core, up to 16."""

    reward_concurrency: int = Field(default=64, ge=1)
    """The most reward calls in flight."""

    reward_error_penalty: float | None = None
    """The reward for a sample whose scoring fails. By default such a sample is left out of training."""

    @field_validator("reward_parts")
    @classmethod
    def _distinct_names(cls, parts: list[RewardPart]) -> list[RewardPart]:
        if repeated := first_repeated(part.name for part in parts):
            raise ValueError(f"two parts are named '{repeated}'.")
        return parts

    def absolute_paths(self) -> dict[str, Any]:
        """The settings that name the judge's and the parts' files, with their paths made absolute."""
        judge = self.genrm_model_path
        return {
            "genrm_model_path": str(local_path(judge).resolve()) if judge and local_path(judge).exists() else judge,
            "genrm_parser_path": absolute_function(self.genrm_parser_path),
            "reward_parts": [
                part.model_dump() | {"custom_rm_path": absolute_function(part.custom_rm_path)}
                for part in self.reward_parts
            ],
        }
