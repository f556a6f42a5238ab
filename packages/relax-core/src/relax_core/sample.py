"""The one record that travels from prompt to gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from relax_core.token_sets import SamplingMask, TopLogProbs

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Experts = NDArray[np.signedinteger[Any]]
"""[tokens, layers with experts, top k]: the experts that each token was routed to, or -1 where that is unknown."""
MediaKind = Literal["image", "video", "audio"]
Message = Mapping[str, Any]
COLUMNS_KEY = "row_columns"
"""Where a prompt's metadata has the whole row."""


class Status(StrEnum):
    """Why a sample ended."""

    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True, eq=False)
class Media:
    """An image, video or audio clip in a token sequence. The samples of a group share one, so it travels once."""

    kind: MediaKind
    digest: str
    """Equal digests mean equal `inputs`."""
    positions: Integers
    """The tokens whose embeddings its features replace, in rising order."""
    inputs: Mapping[str, NDArray[Any]]
    """What the model's processor makes of this item alone, under the names that the model takes."""
    file: bytes
    """As it was given, for engines that run the processor themselves, and for the report."""

    def shifted(self, tokens: int) -> Self:
        return replace(self, positions=self.positions + tokens)


@dataclass(frozen=True, kw_only=True, eq=False)
class Response:
    """A token sequence that the data gives, with its prompt. `loss_mask` marks the assistant's tokens."""

    tokens: Integers
    loss_mask: NDArray[np.bool_]
    media: tuple[Media, ...] = ()
    texts: tuple[str, ...] = ("", "")
    """What the tokens encode: the untrained and the trained pieces in turn."""
    rejected: bool = False


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """One row of a dataset. `text` is what `tokens` encode, chat template included."""

    tokens: Sequence[int]
    id: str = ""
    """The same for rows with the same tokens, media, label and metadata, whatever their file or place in it."""
    text: str = ""
    label: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    media: tuple[Media, ...] = ()
    messages: tuple[Message, ...] = ()
    """What the template rendered as `text`, with `tools`. The two are kept only for agents and judges."""
    tools: tuple[Mapping[str, Any], ...] = ()
    responses: tuple[Response, ...] = ()
    """For SFT and DPO. A conversation has several if its template rewrites earlier turns, and so has a pair."""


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
    pair_id: int | None = None
    """A trainer puts the samples that share it in one micro-batch, because their loss is not a sum over them."""
    media: tuple[Media, ...] = ()
    routed_experts: Experts | None = None
    """The policy's trainer sends each token to these experts. It routes freely where they are -1, or empty."""
    sampling_mask: SamplingMask | None = None
    """The policy's trainer renormalises over it, so `log_probs` are within it. No other field's log-probs are."""

    prompt_id: str = ""
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    response: str = ""
    turns: list[Message] = field(default_factory=list)
    """An agent's messages after the prompt, each with a `role` and a text `content`. `response` is its last reply."""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    status: Status = Status.COMPLETED

    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    """By name and before weighting, the parts of a combined `reward`."""
    reward_extras: dict[str, Any] = field(default_factory=dict)
    """The other keys of a reward that returned a dict, as JSON values. A part's keys are named PART/KEY."""
    answer: str | None = None
    """What a built-in grader read as the response's answer."""
    answer_format: str | None = None
    """What that grader looked for, in words. If this is set and `answer` is not, it found nothing."""
    error: str | None = None
    fault: str | None = None
    """What the reward blamed this sample for, such as a query that ran too long. Unlike an `error`, it is scored."""
    reward_timed_out: bool = False
    """Whether the `fault` is that a reward ran out of time, which may also mean that the reward is stuck."""

    advantages: Floats | None = None
    log_probs: Floats | None = None
    ref_log_probs: Floats | None = None
    teacher_log_probs: Floats | None = None
    teacher_top_log_probs: TopLogProbs | None = None
    values: Floats | None = None
    """The critic's estimate of the return, before token i is drawn."""
    returns: Floats | None = None

    @property
    def data_source(self) -> str:
        """The row's `data_source` column, which tells apart the tasks of one file, or else `source`."""
        return str(self.metadata.get(COLUMNS_KEY, {}).get("data_source") or self.source)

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
            media=prompt.media,
            prompt_id=prompt.id,
            prompt=prompt.text,
            messages=prompt.messages,
            label=prompt.label,
            metadata=dict(prompt.metadata),
            source=prompt.source,
        )

    def append_sampled(
        self,
        tokens: Sequence[int],
        log_probs: Sequence[float],
        versions: Sequence[int],
        routed_experts: Experts | None = None,
        sampling_mask: SamplingMask | None = None,
    ) -> None:
        """Add tokens exactly as the engine sampled them.

        `routed_experts` end with the last of them, and may begin earlier. A token keeps the first experts that it was
        given, since those produced the log-prob of the next one.
        """
        if sampling_mask is not None:
            self.sampling_mask = (self.sampling_mask or SamplingMask.empty(len(self.tokens))) + sampling_mask
        self._append(tokens, log_probs, versions, sampled=True)
        if routed_experts is not None:
            if self.routed_experts is None:
                self.routed_experts = _padded(routed_experts[:0], len(self.tokens))
            latest = self.routed_experts[len(self.tokens) - len(routed_experts) :]
            np.copyto(latest, routed_experts, where=latest < 0)

    def append_observed(self, tokens: Sequence[int], media: Sequence[Media] = ()) -> None:
        """Add tokens that are read and not trained. The positions of `media` count from the first of them."""
        self.media += tuple(item.shifted(len(self.tokens)) for item in media)
        self._append(tokens, [0.0] * len(tokens), [-1] * len(tokens), sampled=False)

    def _append(
        self, tokens: Sequence[int], log_probs: Sequence[float], versions: Sequence[int], *, sampled: bool
    ) -> None:
        self.tokens = np.concatenate([self.tokens, np.array(tokens, dtype=np.int64)])
        self.loss_mask = np.concatenate([self.loss_mask, np.full(len(tokens), sampled)])
        self.rollout_log_probs = np.concatenate([self.rollout_log_probs, np.array(log_probs, dtype=np.float32)])
        self.versions = np.concatenate([self.versions, np.array(versions, dtype=np.int64)])
        if self.routed_experts is not None:
            self.routed_experts = _padded(self.routed_experts, len(self.tokens))
        if self.sampling_mask is not None and (missing := len(self.tokens) - len(self.sampling_mask)):
            self.sampling_mask += SamplingMask.empty(missing)

    def share_score(self, scored: "Sample") -> None:
        """Take the outcome of the branch that was scored for this trajectory."""
        self.reward, self.rewards, self.reward_extras = scored.reward, scored.rewards, scored.reward_extras
        self.error, self.fault, self.reward_timed_out = scored.error, scored.fault, scored.reward_timed_out

    @property
    def response_length(self) -> int:
        """How many tokens were sampled."""
        return int(np.count_nonzero(self.loss_mask))

    @property
    def sampler_log_probs(self) -> Floats:
        """`rollout_log_probs`, renormalised over the sampling mask if there is one."""
        mask = self.sampling_mask
        return self.rollout_log_probs if mask is None else self.rollout_log_probs - mask.log_mass

    @property
    def routed_length(self) -> int:
        """How many tokens at the start have known experts."""
        if self.routed_experts is None:
            return 0
        return int(np.append(self.routed_experts[:, 0, 0] < 0, True).argmax())

    @property
    def trainable(self) -> bool:
        """A failure is never a score: a sample with no reward stays out of advantages and losses."""
        return self.reward is not None and self.response_length > 0


def _padded(experts: Experts, length: int) -> Experts:
    return np.pad(experts, [(0, length - len(experts)), (0, 0), (0, 0)], constant_values=-1)


@dataclass(eq=False)
class Group:
    """All the samples of one prompt in one step, failed ones included."""

    id: int
    samples: list[Sample]
    order: int = 0
    """How many of the step's groups the Rollout chose before this one."""
    row: Any = None
    """Where the bus keeps it, if it was read from there."""


def oldest_version(samples: Sequence[Sample], default: int) -> int:
    """The oldest weights that sampled any of their tokens, or `default` if none has a token."""
    return min((int(s.versions[s.loss_mask].min()) for s in samples if s.response_length), default=default)


def sampled_values(samples: Sequence[Sample], field: str) -> Floats:
    """A field's entries for the sampled tokens of each sample in turn."""
    return np.concatenate([getattr(sample, field)[sample.loss_mask] for sample in samples])


def trainable_trajectories(groups: Sequence[Group]) -> list[list[Sample]]:
    """The trainable branches of each trajectory that has any."""
    trajectories: dict[tuple[int, int], list[Sample]] = {}
    for group in groups:
        for sample in group.samples:
            if sample.trainable:
                trajectories.setdefault((group.id, sample.trajectory_id), []).append(sample)
    return list(trajectories.values())
