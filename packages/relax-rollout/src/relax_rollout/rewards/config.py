"""The reward settings."""

from pydantic import Field

from relax_core.settings import Settings


class RewardConfig(Settings):
    """Rewards"""

    rm_type: str | None = None
    """A built-in reward: math, gsm8k, deepscaler, dapo, multiple_choice, f1 or remote_rm. With the prefix boxed_,
    only the response's last box is graded."""

    custom_rm_path: str | None = None
    """Your own reward, as package.module.function or file.py:function. It takes (args, sample) or (sample)."""

    group_rm: bool = False
    """Call your reward once a group, with a list of samples. It returns a list of the same length."""

    reward_key: str | None = None
    """The entry to train on when a reward returns a dict. By default 'score', then 'reward'."""

    rm_url: str | None = None
    """Where remote_rm posts the prompt, response and label."""

    reward_timeout: float = Field(default=30.0, gt=0)
    """Seconds that one reward call may take, not counting queueing or worker start-up."""

    reward_workers: int | None = Field(default=None, ge=1)
    """The most reward worker processes, started as needed. By default one a core, up to 16."""

    reward_concurrency: int = Field(default=64, ge=1)
    """The most reward calls in flight."""

    reward_error_penalty: float | None = None
    """The reward for a sample whose scoring fails. By default such a sample is left out of training."""
