from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, model_validator


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Reward(Part):
    name: str
    weight: float = 1.0


class Optimizer(Part):
    """Optimizer.

    Only the first line is a title.
    """

    lr: float = Field(1e-3, gt=0)
    """Step size; 100% of it | after warm-up."""
    min_reward: float | None = 0.0
    betas: tuple[float, float] = (0.9, 0.99)
    algorithm: Literal["grpo", "reinforce"] = "grpo"
    bits: Literal[1, 8] = 8
    use_kl: bool = False


class Data(Part):
    """Data and rewards."""

    steps: int = 10
    warmup: int = 0
    note: str | None = None
    save: Path | None = None
    stop: list[str] = []
    eval_data: dict[str, str] = {}
    extra: dict[str, float] = {}
    reward: str | list[Reward] = "exact"


class Settings(Optimizer, Data):
    """The whole run."""

    steps: int = 20

    @model_validator(mode="after")
    def _warmup_fits(self):
        if self.warmup > self.steps:
            raise ValueError("warmup is longer than the run")
        return self


@pytest.fixture(scope="session")
def schema():
    return Settings
