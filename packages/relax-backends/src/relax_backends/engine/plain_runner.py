"""The engine's forward passes on the plain path, through the model's own attention and cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from relax_backends.config import EngineConfig
from relax_backends.engine.cohort import Cohort
from relax_backends.engine.plain_probe import PlainProbe
from relax_backends.engine.sampler import sample_for
from relax_backends.engine.scheduler import Batch, Job, Scheduler
from relax_backends.model.plain import short_rope_length
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.plain_memory import FREE_PADDING, MOST_PADDED, most_running, scanned_length

Item = TypeVar("Item")

# Less than `MOST_PADDED`, so that a cohort is not recomputed as soon as a row leaves.
_PADDED_AT_FIRST = 1.5


def plain_scheduler(spec: ModelSpec, config: EngineConfig, cache_tokens: int) -> Scheduler:
    """It admits all that fit at once, since the runner finds the equal prompts and divides the prefill itself."""
    return Scheduler(cache_tokens, most_running(spec, config), max_prefill_tokens=cache_tokens, chunked=False)


class PlainRunner:
    """Prefills each distinct prompt once, and decodes the jobs in as few cohorts as the model and memory allow."""

    def __init__(self, policy: Policy, config: EngineConfig) -> None:
        self._policy, self._max_prefill_tokens = policy, config.max_prefill_tokens
        self._probe = PlainProbe(policy)
        self._short = short_rope_length(policy.spec)
        self._cohorts: dict[Cohort, list[Job]] = {}

    def allocate(self, cache_tokens: int) -> None:
        """Each cohort's cache grows as it needs to."""

    def free(self) -> None:
        self._cohorts = {}

    def next_tokens(self, batch: Batch) -> list[tuple[int, float]]:
        """The next token of each of `batch.jobs`, and its log-prob."""
        self._keep(batch.decode)
        self._join()
        drawn: dict[Job, tuple[int, float]] = {}
        for cohort, jobs in self._cohorts.items():
            logits = cohort.decode([job.tokens[-1] for job in jobs])
            drawn.update(zip(jobs, sample_for(self._policy.kernels, logits, range(len(jobs)), jobs), strict=True))
        drawn.update(self._prefill([job for job in batch.jobs if job not in drawn]))
        return [drawn[job] for job in batch.jobs]

    def _keep(self, decoding: list[Job]) -> None:
        """Drop the rows of other jobs, and those that must be prefilled again."""
        # The token that outgrows the short rotary frequencies changes the keys of all before it.
        going_on = {job for job in decoding if len(job.tokens) != self._short + 1}
        cohorts, self._cohorts = self._cohorts, {}
        for cohort, jobs in cohorts.items():
            rows = [row for row, job in enumerate(jobs) if job in going_on]
            kept, width = [jobs[row] for row in rows], cohort.width + 1
            if kept and self._can_decode(kept, width, MOST_PADDED, self._probe.joins, self._probe.pads):
                cohort.select(rows)
                self._cohorts[cohort] = kept

    def _join(self) -> None:
        def fit(cohorts: list[Cohort]) -> bool:
            jobs = [job for cohort in cohorts for job in self._cohorts[cohort]]
            return self._can_decode(jobs, cohorts[0].width + 1, _PADDED_AT_FIRST, self._probe.joins)

        for widest, *others in _runs(sorted(self._cohorts, key=lambda cohort: -cohort.width), fit):
            if others:
                widest.absorb(others)
                self._cohorts[widest] += [job for other in others for job in self._cohorts.pop(other)]

    def _prefill(self, waiting: list[Job]) -> Iterator[tuple[Job, tuple[int, float]]]:
        by_prompt: dict[tuple[int, ...], list[Job]] = {}
        for job in sorted(waiting, key=lambda job: -len(job.tokens)):
            by_prompt.setdefault(tuple(job.tokens), []).append(job)

        def fit(prompts: list[tuple[int, ...]]) -> bool:
            width, jobs = len(prompts[0]), [job for prompt in prompts for job in by_prompt[prompt]]
            if len(prompts) * scanned_length(self._policy.spec, width) > self._max_prefill_tokens:
                return False
            is_unpadded = len(prompts[-1]) == width
            return is_unpadded or (self._are_alike(jobs, width, _PADDED_AT_FIRST) and self._probe.pads(width))

        for prompts in _runs(list(by_prompt), fit):
            jobs = [job for prompt in prompts for job in by_prompt[prompt]]
            rows = [row for row, prompt in enumerate(prompts) for _ in by_prompt[prompt]]
            cohort = self._probe.cohort()
            logits = cohort.prefill(prompts, use_cache=self._probe.caches)
            if self._probe.caches:
                cohort.select(rows)
                self._cohorts[cohort] = jobs
            yield from zip(jobs, sample_for(self._policy.kernels, logits, rows, jobs), strict=True)

    def _can_decode(self, jobs: list[Job], width: int, most_padded: float, *proofs: Callable[[int], bool]) -> bool:
        """Whether the jobs need no padding in `width` columns, or else little, and one of the `proofs` holds."""
        if all(len(job.tokens) == width for job in jobs):
            return True
        are_alike = self._probe.is_recurrent or self._are_alike(jobs, width, most_padded)
        return are_alike and any(holds(width) for holds in proofs)

    def _are_alike(self, jobs: list[Job], width: int, most_padded: float) -> bool:
        """Whether their lengths let the jobs be padded to `width`."""
        lengths = [len(job.tokens) for job in jobs]
        widest = min(self._policy.spec.context_length, most_padded * sum(lengths) / len(lengths) + FREE_PADDING)
        return width <= widest and not min(lengths) <= self._short < max(lengths)


def _runs(items: Sequence[Item], fit: Callable[[list[Item]], bool]) -> list[list[Item]]:
    """Cut the items into runs, each as long as it will `fit`."""
    runs: list[list[Item]] = []
    for item in items:
        if runs and fit([*runs[-1], item]):
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs
