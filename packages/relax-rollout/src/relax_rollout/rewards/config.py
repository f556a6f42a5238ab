"""The settings of rewards and of the judge."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from relax_core import SamplingParams, Settings
from relax_rollout.data.locations import absolute_function, local_path
from relax_rollout.data.row import first_repeated

DEFAULT_VERDICTS = {"yes": 1.0, "no": 0.0}


class JudgeMessage(Settings):
    """One message of the judge's prompt."""

    role: Literal["system", "user", "assistant"]
    content: str
    """A Jinja template."""


class JudgeConfig(Settings):
    """The judge (GenRM)"""

    genrm_model_path: str | None = None
    """A frozen chat model that judges responses, for the reward genrm. That is the reward if no other is set."""
    genrm_url: str | None = None
    """A judge behind an OpenAI-style API, in place of --genrm-model-path. Give a key as the password of the base
    URL: https://:${KEY}@HOST/v1."""
    genrm_model_name: str | None = None
    """The model to ask for at --genrm-url."""
    genrm_rubric: str | None = None
    """What makes a response good, in plain text, for the reward genrm_rank. Unset: doing what the prompt asks,
    correctly and without waste."""
    genrm_template: str | list[JudgeMessage] | None = None
    """What the judge is asked: a Jinja template of one user message, or a list of messages. It may use prompt,
    response, label, metadata, messages and turns. Unset: whether the response is correct, yes or no."""
    genrm_verdicts: dict[str, float] = Field(default=DEFAULT_VERDICTS)
    """The score of each verdict. The judge gives one after its last 'Verdict:', or else begins with it."""
    genrm_parser_path: str | None = None
    """Your own verdict parser, as package.module.function or file.py:function. It takes the judge's reply, and
    returns a number, or None if the reply is unreadable."""
    genrm_max_response_len: int = Field(default=1024, gt=0)
    """The most tokens in the judge's reply."""
    genrm_temperature: float = Field(default=0.0, ge=0)
    """The judge's sampling temperature. 0 is greedy."""
    genrm_top_p: float = Field(default=1.0, gt=0, le=1)
    """As --rollout-top-p, for the judge."""
    genrm_top_k: int = Field(default=-1, ge=-1)
    """As --rollout-top-k, for the judge."""

    @property
    def has_judge(self) -> bool:
        return bool(self.genrm_model_path or self.genrm_url)

    @property
    def judge_sampling(self) -> SamplingParams:
        return SamplingParams(
            max_new_tokens=self.genrm_max_response_len,
            temperature=self.genrm_temperature,
            top_p=self.genrm_top_p,
            top_k=self.genrm_top_k,
        )

    @property
    def judge_roles(self) -> list[str]:
        """The roles of the messages in the judge's prompt."""
        return [m.role for m in self.genrm_template] if isinstance(self.genrm_template, list) else ["user"]

    @field_validator("genrm_verdicts", mode="before")
    @classmethod
    def _fold_verdicts(cls, given: object) -> object:
        """YAML reads the keys 5 and true as a number and a bool."""
        if not isinstance(given, dict):
            return given
        folded = {str(verdict).strip().lower(): score for verdict, score in given.items()}
        if len(folded) < max(len(given), 2) or "" in folded:
            raise ValueError("it needs two or more verdicts, which differ by more than letter case.")
        return folded

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if self.genrm_model_path and self.genrm_url:
            raise ValueError("genrm_model_path and genrm_url both give the judge. Keep one.")
        if self.genrm_parser_path and self.genrm_verdicts != DEFAULT_VERDICTS:
            raise ValueError("genrm_parser_path and genrm_verdicts both say how to read a verdict. Keep one.")
        if isinstance(self.genrm_template, list) and [m.role for m in self.genrm_template[-1:]] != ["user"]:
            raise ValueError("genrm_template must end with a user message, for the judge to answer.")
        return self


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
    """A built-in reward: math, gsm8k, deepscaler, dapo, multiple_choice, f1, reasoning_gym, remote_rm, genrm or
    genrm_rank. With the prefix boxed_, only the response's last box is graded."""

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
    """Seconds that one reward call may take, not counting queueing or worker start-up. A local judge has no
    limit."""

    reward_timeout_score: float | None = None
    """Take a reward call that runs past --reward-timeout as the sample's fault, and give it this score. By default
    that is a failure of the reward."""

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
