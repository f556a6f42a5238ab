"""Continuous batching: chooses the requests of each forward pass. It uses no tensors and no clock."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from relax_backends.engine.radix_cache import RadixCache
from relax_core import Request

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
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    slots: "array[int]" = field(default_factory=lambda: array("q"))
    """Each token's KV cache slot, which is allocated just before the forward pass that computes it."""
    cached: int = 0
    """How many leading tokens the coming forward pass finds in the cache, or gets from another job."""

    @property
    def prompt_length(self) -> int:
        return len(self.request.tokens) - self.request.resumed

    def keys(self, start: int = 0) -> list[int]:
        """The radix cache's keys for the tokens from `start` on."""
        return self.request_keys[start:] + self.tokens[max(start, len(self.request_keys)) :]


@dataclass(frozen=True)
class Batch:
    """One forward pass, which gives each job its next token. `decode` jobs bring one new token each."""

    decode: list[Job]
    prefill: list[Job]

    @property
    def jobs(self) -> list[Job]:
        return self.decode + self.prefill


class Scheduler:
    """First come, first served. When the cache is full the newest job is pre-empted, and recomputed later."""

    def __init__(self, cache_tokens: int, max_running: int, max_prefill_tokens: int) -> None:
        self.cache = RadixCache(cache_tokens)
        self._max_running = max_running
        self._max_prefill_tokens = max_prefill_tokens
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []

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

    def schedule(self) -> Batch:
        while self.cache.free < len(self._running):
            self._preempt_newest()
        decode = list(self._running)
        for job in decode:
            self._allocate_slots(job)
        return Batch(decode, self._admit())

    def _admit(self) -> list[Job]:
        admitted: list[Job] = []
        budget = self._max_prefill_tokens
        while self._waiting and len(self._running) < self._max_running:
            job = self._waiting[0]
            new = len(job.tokens) - self.cache.match_prefix(job.root, job.keys())
            if new + _HEADROOM_TOKENS * len(self._running) > self.cache.free or (admitted and new > max(budget, 0)):
                break
            budget -= new
            self._allocate_slots(job)
            self._running.append(self._waiting.popleft())
            admitted.append(job)
        return admitted

    def _allocate_slots(self, job: Job) -> None:
        free = self.cache.free
        for key in job.keys(len(job.slots)):
            job.slots.append(self.cache.acquire(job.slots[-1] if job.slots else job.root, key))
        job.cached = len(job.tokens) - (free - self.cache.free)

    def _preempt_newest(self) -> None:
        job = self._running.pop()
        self._release(job)
        self._waiting.appendleft(job)

    def _release(self, job: Job) -> None:
        self.cache.release(job.slots)
        job.slots = array("q")
