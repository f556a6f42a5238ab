"""The settings of a model that judges responses."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from relax_core import SamplingParams, Settings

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
        if self.genrm_parser_path and self.genrm_verdicts != DEFAULT_VERDICTS:
            raise ValueError("genrm_parser_path and genrm_verdicts both say how to read a verdict. Keep one.")
        if isinstance(self.genrm_template, list) and [m.role for m in self.genrm_template[-1:]] != ["user"]:
            raise ValueError("genrm_template must end with a user message, for the judge to answer.")
        return self
