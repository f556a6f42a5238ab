"""Runs a prompt sampler for the Rollout role."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast
from uuid import uuid4

from relax_core.components import PromptSource
from relax_core.curriculum.config import UNIFORM
from relax_core.curriculum.interface import PromptSampler
from relax_core.curriculum.memory import CommittedMemory, MemoryUpdate, SamplerMemory
from relax_core.curriculum.pass_rate import PassRateSampler
from relax_core.curriculum.retire import RetireSampler
from relax_core.episode import seed_of
from relax_core.errors import InputError, RunError, suggest
from relax_core.ledger import Ledger, Settlement
from relax_core.metrics import Metrics, last_branches, prefixed
from relax_core.pauses import Pauses
from relax_core.plugins import import_function
from relax_core.sample import Group, Prompt

if TYPE_CHECKING:
    from relax_core.job_config import JobConfig

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

PROMPT_SAMPLERS: dict[str, type[PromptSampler] | None] = {
    UNIFORM: None,
    "pass-rate": PassRateSampler,
    "retire": RetireSampler,
}
MOST_SKIPS_IN_A_ROW = 200
_LOGGED_REASONS = 10


def sampler_class(config: JobConfig) -> type[PromptSampler] | None:
    """None for the uniform order."""
    if config.is_offline or not config.trains:
        return None
    if (name := config.prompt_sampler) in PROMPT_SAMPLERS:
        return PROMPT_SAMPLERS[name]
    if "." not in name:
        hint = suggest(name, PROMPT_SAMPLERS)
        raise InputError(f"prompt_sampler: there is no '{name}'. {hint} Name a class of your own as file.py:Class.")
    found = import_function(name)
    if not (isinstance(found, type) and all(callable(getattr(found, each, None)) for each in ("skip", "observe"))):
        raise InputError(f"prompt_sampler: {name} is not a class with the methods skip and observe.")
    return cast(type[PromptSampler], found)


def check_sampler(config: JobConfig) -> None:
    if not sampler_class(config) or config.prompt_sampler not in PROMPT_SAMPLERS:
        return
    if config.n_samples_per_prompt == 1:
        raise InputError("prompt_sampler: a group of one has no pass rate to go by. Raise n_samples_per_prompt.")
    if config.opd_only_reward:
        raise InputError("prompt_sampler: it goes by rewards, which --opd-only-reward does not train on.")


@dataclass
class Skips:
    """What the sampler did in one step."""

    reasons: Counter[str] = field(default_factory=Counter)
    overruled: int = 0


class Curriculum:
    """The sampler thins the uniform order, so a number still decides a prompt, and a skipped one is filtered."""

    def __init__(self, sampler: type[PromptSampler], config: JobConfig, prompts: PromptSource) -> None:
        self._class, self._config = sampler, config
        self._read: Callable[[int], Prompt] = getattr(prompts, "peek", prompts.draw)
        self._has_warned = False
        self.recall(CommittedMemory())

    @property
    def revision(self) -> str:
        """That of the committed memory, unless this has gone ahead of it."""
        return uuid4().hex if self._memory.changes else self._revision

    def recall(self, committed: CommittedMemory) -> None:
        self._memory = SamplerMemory(committed.samplers.get(self._class.__name__))
        self._revision = committed.revision
        self._sampler = self._call(self._class, self._config, self._memory)

    async def issue(
        self, count: int, step: int, issuer: Ledger, settlement: Settlement, skips: Skips, begun: Container[int]
    ) -> list[int]:
        """The numbers of the next prompts to sample. Those whose groups were `begun` earlier are not skipped."""
        taken: list[int] = []
        in_a_row, pauses = 0, Pauses()
        while len(taken) < count:
            (number,) = issuer.issue(1)
            reason = None if number in begun else self._skip(number, step)
            await pauses.if_due()
            if reason and in_a_row < MOST_SKIPS_IN_A_ROW:
                in_a_row += 1
                skips.reasons[reason] += 1
                settlement.filtered[f"skipped: {reason}"] += 1
                settlement.settled.append(number)
                settlement.issued = max(settlement.issued, number + 1)
                await asyncio.sleep(0)  # Heartbeats must go on through a long search.
                continue
            if reason:
                skips.overruled += 1
                self._warn_of_overruling(reason)
            taken.append(number)
            in_a_row = 0
        return taken

    def observe(self, step: int, groups: Sequence[Group]) -> MemoryUpdate:
        for group in groups:
            if scored := [sample for sample in last_branches([group]) if sample.reward is not None]:
                self._call(self._sampler.observe, self._peek(group.id), step, scored)
        changes, self._memory.changes, self._revision = self._memory.changes, {}, uuid4().hex
        return MemoryUpdate(self._class.__name__, changes, self._revision)

    def _peek(self, number: int) -> Prompt:
        if (prompt := self._read(number)).id:
            return prompt
        # A user's own source may give no ids, and its prompts must not all share one record.
        return replace(prompt, id=f"{seed_of(repr((list(prompt.tokens), prompt.label))):016x}")

    def _skip(self, number: int, step: int) -> str | None:
        coin = seed_of(f"prompt-sampler/{self._config.seed}/{number}") % 2**53 / 2**53
        reason = self._call(self._sampler.skip, self._peek(number), step, coin)
        if reason is not None and not (reason and isinstance(reason, str)):
            name = self._config.prompt_sampler
            raise RunError(f"The prompt sampler {name} returned {reason!r} from skip, not a reason in words or None.")
        return reason

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return function(*arguments)
        except Exception as error:
            name = self._config.prompt_sampler
            raise RunError(
                f"The prompt sampler {name} raised {type(error).__name__} in {function.__name__}: {error}"
            ) from error

    def _warn_of_overruling(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The prompt sampler skipped %d prompts in a row, the last as '%s', so the run samples some that it "
                "would skip. If all are solved, add harder prompts. Otherwise check --pass-reward.",
                *(MOST_SKIPS_IN_A_ROW, reason),
            )


def describe_sampling(skips: Skips, groups: Sequence[Group]) -> Metrics:
    skipped, sources = skips.reasons.total(), Counter(group.samples[0].source for group in groups)
    metrics = {"skipped": skipped, "skipped_share": skipped / (skipped + len(groups)), "overruled": skips.overruled}
    metrics |= {f"skipped/{reason}": count for reason, count in skips.reasons.most_common(_LOGGED_REASONS)}
    return prefixed("sampler", metrics | {f"groups/{source}": count for source, count in sources.items() if source})
