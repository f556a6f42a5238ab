"""One run of an agent on one prompt, as tokens. Whatever the agent does, the record stays aligned."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import numpy as np

from relax_core.sample import Media, Prompt, Sample, Status
from relax_core.seams.engine import Generation, Request, SamplingParams

COUNTS_KEY = "agent_counts"
"""Where a sample's metadata holds its episode's `counts`."""


class LimitReachedError(Exception):
    """The episode has no turns or tokens left. It is truncated, and scored as it stands."""


class EpisodeError(Exception):
    """The episode fails with this message, whose first word names the kind of failure."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    turns: int
    context_length: int
    seconds: float | None = None
    """The time limit, which does not count waits for the model."""
    concurrency: int | None = None
    lockstep: bool = False
    """Turns reach the engine in whole batches, so that its results do not depend on how long tools take."""


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


class Episode:
    """An agent calls `generate`, and may set `reward`, `reward_parts`, `fault`, `truncated`, `metadata` and `counts`.

    `request` is the pattern for the episode's requests. Its `max_new_tokens` is for all of them together.
    """

    def __init__(
        self,
        prompt: Prompt,
        request: Request,
        limits: Limits,
        send: Callable[[Request], Awaitable[Generation]],
        *,
        group_id: int = 0,
        trajectory_id: int = 0,
        evaluation: bool = False,
    ) -> None:
        self.prompt = prompt
        self.sampling: SamplingParams = request.sampling
        self.seed = request.seed
        self.evaluation = evaluation
        self.branches: list[Sample] = []
        """The branch that was extended most recently comes last."""
        self.reward: float | None = None
        self.reward_parts: dict[str, float] = {}
        self.fault: str | None = None
        self.truncated = False
        self.metadata: dict[str, Any] = dict(prompt.metadata)
        self.counts = Counter(turns=0, tool_calls=0, tool_errors=0)
        self._request, self._limits, self._send = request, limits, send
        self._ids = {"group_id": group_id, "trajectory_id": trajectory_id}
        self._tokens_left = request.sampling.max_new_tokens
        self._one_turn = asyncio.Lock()
        self._waited, self._waiting_since = 0.0, monotonic()

    def blank_sample(self) -> Sample:
        return Sample.from_prompt(self.prompt, **self._ids)

    @property
    def exhausted(self) -> bool:
        return self.counts["turns"] >= self._limits.turns or self._tokens_left <= 0

    def clock(self) -> float:
        """Seconds on a clock that stands still while the model is awaited."""
        return (self._waiting_since if self._one_turn.locked() else monotonic()) - self._waited

    async def generate(
        self, tokens: Sequence[int], media: Sequence[Media] = (), *, max_new_tokens: int = 0, stop: Sequence[str] = ()
    ) -> tuple[Generation, Sample]:
        """Sample one reply, and return it with the branch that it now ends.

        An input that begins with the whole of a branch extends it, and any other starts a new one.
        """
        async with self._one_turn:
            request = self._next_request(tokens, media, max_new_tokens, stop)
            self._waiting_since = monotonic()
            try:
                reply = await self._send(request)
            finally:
                self._waited += monotonic() - self._waiting_since
                self._waiting_since = monotonic()
            self.counts["turns"] += 1
            self._tokens_left -= len(reply.tokens)
            branch = self._branch_for(tokens, media)
            branch.append_sampled(
                reply.tokens, reply.log_probs, reply.versions, reply.routed_experts, reply.sampling_mask
            )
            branch.response, branch.status = reply.text, reply.status
            return reply, branch

    def _next_request(self, tokens: Sequence[int], media: Sequence[Media], most: int, stop: Sequence[str]) -> Request:
        limits, name = self._limits, f"{self._request.id}#{self.counts['turns']}"
        room = min(self._tokens_left, limits.context_length - len(tokens))
        if self.exhausted or room <= 0:
            self.truncated = True
            raise LimitReachedError(
                f"The episode has had {self.counts['turns']} of {limits.turns} turns (--max-turns) and has "
                f"{self._tokens_left} tokens left to sample (--rollout-max-response-len). This input has "
                f"{len(tokens)} tokens, and the context {limits.context_length} (--rollout-max-context-len)."
            )
        sampling = replace(self.sampling, max_new_tokens=min(room, most or room), stop=(*self.sampling.stop, *stop))
        branch = self._continued(tokens, media) if self._request.return_routed_experts else None
        return replace(
            self._request,
            id=name,
            seed=seed_of(name),
            tokens=list(tokens),
            media=tuple(media),
            sampling=sampling,
            routed_experts_start=branch.routed_length if branch else 0,
        )

    def _continued(self, tokens: Sequence[int], media: Sequence[Media]) -> Sample | None:
        continued = [branch for branch in self.branches if shared_length(branch, tokens, media) == len(branch.tokens)]
        return max(continued, key=lambda branch: len(branch.tokens), default=None)

    def _branch_for(self, tokens: Sequence[int], media: Sequence[Media]) -> Sample:
        if branch := self._continued(tokens, media):
            self.branches.remove(branch)
        else:
            branch = Sample.from_prompt(replace(self.prompt, tokens=()), **self._ids)
        branch.append_observed(tokens[len(branch.tokens) :])
        branch.media = tuple(media)
        self.branches.append(branch)
        return branch

    def samples(self, error: str | None) -> list[Sample]:
        """The finished trajectory. Its last sample is the one to score."""
        samples = self.branches or [self.blank_sample()]
        status = Status.FAILED if error else Status.TRUNCATED if self.truncated else samples[-1].status
        for sample in samples:
            sample.status, sample.error, sample.reward = status, error, None if error else self.reward
            sample.rewards, sample.fault = ({}, None) if error else (dict(self.reward_parts), self.fault)
            sample.metadata = self.metadata | {COUNTS_KEY: dict(self.counts)}
        return samples


def shared_length(sample: Sample, tokens: Sequence[int], media: Sequence[Media]) -> int:
    """The length of their shared prefix. Placeholder tokens match only where they stand for the same media."""
    length = min(len(sample.tokens), len(tokens))
    differences = np.flatnonzero(sample.tokens[:length] != np.asarray(tokens[:length]))
    ours, theirs = ({(int(item.positions[0]), item.digest) for item in items} for items in (sample.media, media))
    return min([length, *differences[:1].tolist(), *(start for start, _ in ours ^ theirs)])
