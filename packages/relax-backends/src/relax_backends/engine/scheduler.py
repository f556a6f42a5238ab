"""Continuous batching: chooses the requests of each forward pass. It uses no tensors and no clock."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from relax_backends.engine.radix_cache import RadixCache
from relax_core import Experts, Request

# A request is admitted only if those running can then go on for this many tokens, or it would soon be pre-empted.
_HEADROOM_TOKENS = 8


@dataclass(eq=False)
class Job:
    """The state of a request that is waiting or running."""

    request: Request
    tokens: list[int]
    max_length: int
    root: int = -1
    request_keys: list[int] = field(default_factory=list)
    """The `token_keys` of a request with media."""
    position_shift: float = 0
    """A sampled token's rotary position minus its index. Images and videos take fewer positions than tokens."""
    longest_image: int = 0
    """In tokens, if an image's tokens attend both ways and so must be in one forward pass."""
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    sampling_masks: list[tuple[NDArray[np.int32], float]] = field(default_factory=list)
    """If asked for: the set that each new token was drawn from, and the log of its probability."""
    slots: "array[int]" = field(default_factory=lambda: array("q"))
    """Each token's KV cache slot, which is allocated just before the forward pass that computes it."""
    cached: int = 0
    """How many leading tokens the coming forward pass finds in the cache, or gets from another job."""
    routed_experts: list[Experts] = field(default_factory=list)
    routed_length: int = field(init=False)
    """How many leading tokens the caller already has the experts of, or will find in `routed_experts`."""

    def __post_init__(self) -> None:
        self.routed_length = self.request.routed_experts_start

    def add_experts(self, experts: Experts) -> None:
        self.routed_experts.append(experts)
        self.routed_length += len(experts)

    @property
    def prompt_length(self) -> int:
        return len(self.request.tokens) - self.request.resumed

    @property
    def is_prefilled(self) -> bool:
        """Whether the coming forward pass reaches its last token."""
        return len(self.slots) == len(self.tokens)

    def keys(self, start: int = 0) -> list[int]:
        """The radix cache's keys for the tokens from `start` on."""
        return self.request_keys[start:] + self.tokens[max(start, len(self.request_keys)) :]


@dataclass(frozen=True)
class Batch:
    """One step. `decode` jobs bring one new token each, and `prefill` jobs the tokens that they have slots for."""

    decode: list[Job]
    prefill: list[Job]
    jobs: list[Job]
    """Those that get their next token: all but one whose prefill goes on in the next step."""


class Scheduler:
    """First come, first served. When the cache is full the newest job is pre-empted, and recomputed later.

    With `chunked`, a prompt that exceeds the step's prefill budget is spread over several. Otherwise it goes alone.
    """

    def __init__(self, cache_tokens: int, max_running: int, max_prefill_tokens: int, *, chunked: bool = True) -> None:
        self.cache = RadixCache(cache_tokens)
        self._max_running = max_running
        self._max_prefill_tokens = max_prefill_tokens
        self._chunked = chunked
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._unfinished: Job | None = None
        """The newest running job, if its prefill is not complete."""
        self._too_large: Job | None = None
        """The first waiting job, if it did not fit. Its prompt is not looked up again until slots are released."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def remove(self, job: Job) -> None:
        (self._running if job.slots else self._waiting).remove(job)
        self._release(job)

    def preempt_all(self) -> None:
        """Empty the cache."""
        while self._running:
            self._preempt_newest()

    def resize(self, cache_tokens: int) -> None:
        self.preempt_all()
        self.cache, self._too_large = RadixCache(cache_tokens), None

    def schedule(self) -> Batch:
        while self.cache.free < len(self._running) + self._overshoot():
            self._preempt_newest()
        decode = [job for job in self._running if job is not self._unfinished]
        for job in decode:
            job.slots.append(slot := self.cache.acquire(job.slots[-1], job.tokens[-1]))
            job.cached = len(job.slots) - 1 + self.cache.is_shared(slot)
        prefill = self._admit()
        self._unfinished = prefill[-1] if prefill and not prefill[-1].is_prefilled else None
        return Batch(decode, prefill, decode + [job for job in prefill if job is not self._unfinished])

    def _admit(self) -> list[Job]:
        admitted: list[Job] = []
        budget = self._max_prefill_tokens
        if self._unfinished:
            budget -= self._allocate_slots(self._unfinished, min(budget, self.cache.free - self._overshoot()))
            admitted.append(self._unfinished)
        while self._waiting and len(self._running) < self._max_running and self._waiting[0] is not self._too_large:
            if admitted and not admitted[-1].is_prefilled:
                break
            job = self._waiting[0]
            new = len(job.tokens) - self.cache.match_prefix(job.root, job.keys())
            if new + _HEADROOM_TOKENS * len(self._running) > self.cache.free:
                self._too_large = job
                break
            if admitted and new > max(budget, 0) and not (self._chunked and budget > 0):
                break
            budget -= self._allocate_slots(job, max(budget, 1) if self._chunked else len(job.tokens))
            self._running.append(self._waiting.popleft())
            admitted.append(job)
        return admitted

    def _overshoot(self) -> int:
        """How many more slots than it is offered the unfinished prefill may take, to reach the end of an image."""
        job = self._unfinished
        return max(0, min(job.longest_image, len(job.tokens) - len(job.slots)) - 1) if job else 0

    def _allocate_slots(self, job: Job, most: int) -> int:
        """Give the job's next tokens their slots, until `most` of them are new. Returns how many are."""
        cache, slots = self.cache, job.slots
        free, new = cache.free, 0
        for key, following in pairwise([*job.keys(len(slots)), 0]):
            slots.append(cache.acquire(slots[-1] if slots else job.root, key))
            if (new := free - cache.free) >= most and not (job.longest_image and key + 1 == following < 0):
                break
        job.cached = len(slots) - new
        return new

    def _preempt_newest(self) -> None:
        job = self._running.pop()
        self._release(job)
        self._waiting.appendleft(job)

    def _release(self, job: Job) -> None:
        self.cache.release(job.slots)
        job.slots, self._too_large = array("q"), None
        if job is self._unfinished:
            self._unfinished = None
