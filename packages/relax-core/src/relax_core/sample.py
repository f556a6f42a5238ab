"""The one record that travels from prompt to gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class Status(StrEnum):
    """Why a sample ended."""

    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of a dataset. `text` is what `tokens` encode, chat template included."""

    tokens: Sequence[int]
    text: str = ""
    label: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""


@dataclass(kw_only=True, eq=False)
class Sample:
    """One token sequence. Every array is as long as `tokens`, and entry i describes token i.

    `loss_mask` marks the sampled tokens. Elsewhere log-probs are 0 and versions are -1.
    Samples of a group that share a `trajectory_id` are branches of one episode and share its reward.
    """

    tokens: Integers
    loss_mask: NDArray[np.bool_]
    rollout_log_probs: Floats
    versions: Integers
    group_id: int = 0
    trajectory_id: int = 0

    prompt: str = ""
    response: str = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    status: Status = Status.COMPLETED

    reward: float | None = None
    error: str | None = None

    advantages: Floats | None = None
    log_probs: Floats | None = None
    ref_log_probs: Floats | None = None

    @classmethod
    def from_prompt(cls, prompt: Prompt, *, group_id: int = 0, trajectory_id: int = 0) -> Self:
        """A sample with no response yet."""
        length = len(prompt.tokens)
        return cls(
            tokens=np.array(prompt.tokens, dtype=np.int64),
            loss_mask=np.zeros(length, dtype=np.bool_),
            rollout_log_probs=np.zeros(length, dtype=np.float32),
            versions=np.full(length, -1, dtype=np.int64),
            group_id=group_id,
            trajectory_id=trajectory_id,
            prompt=prompt.text,
            label=prompt.label,
            metadata=dict(prompt.metadata),
            source=prompt.source,
        )

    def append_sampled(self, tokens: Sequence[int], log_probs: Sequence[float], versions: Sequence[int]) -> None:
        """Add tokens exactly as the engine sampled them."""
        self.tokens = np.concatenate([self.tokens, np.array(tokens, dtype=np.int64)])
        self.loss_mask = np.concatenate([self.loss_mask, np.ones(len(tokens), dtype=np.bool_)])
        self.rollout_log_probs = np.concatenate([self.rollout_log_probs, np.array(log_probs, dtype=np.float32)])
        self.versions = np.concatenate([self.versions, np.array(versions, dtype=np.int64)])

    @property
    def response_length(self) -> int:
        """How many tokens were sampled."""
        return int(self.loss_mask.sum())

    @property
    def trainable(self) -> bool:
        """A failure is never a score: a sample with no reward stays out of advantages and losses."""
        return self.reward is not None and self.response_length > 0


@dataclass(eq=False)
class Group:
    """All the samples drawn for one issue of one prompt, failed ones included."""

    id: int
    samples: list[Sample]


def oldest_version(samples: Sequence[Sample], default: int) -> int:
    """The oldest weights that sampled any of their tokens, or `default` if none has a token."""
    return min((int(s.versions[s.loss_mask].min()) for s in samples if s.response_length), default=default)
