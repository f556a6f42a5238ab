"""Score a group's samples as they finish generating."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from relax_core.errors import InputError
from relax_core.sample import Prompt, Sample, Status
from relax_rollout.rewards.catalog import Catalog, Reward
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.outcome import Failure, Outcome


class Rewards:
    """A `Scorer`. Building one checks the config and starts nothing.

    `args` is the first argument of the user's functions. `function` is a reward given as an object, and takes
    the place of the config's. A row's metadata may name its own `rm_type` or `custom_rm_path`.
    """

    def __init__(
        self, config: RewardConfig, *, args: object = None, function: Callable[..., Any] | None = None
    ) -> None:
        self._config = config
        self._catalog = Catalog(config, args, function)
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raise InputError for the first prompt that could not be scored."""
        for prompt in prompts:
            try:
                self._catalog.choose(prompt.metadata).check_label(prompt.label)
            except InputError as error:
                row = prompt.metadata.get("row")
                place = (prompt.source or "The prompts") + ("" if row is None else f", row {row}")
                raise InputError(f"{place}: {error}") from error

    async def score(self, group: Sequence[Awaitable[Sample]]) -> list[Sample]:
        """Return the samples in order, each with a `reward` or an `error`. Only the awaitables' errors propagate."""
        generations = [asyncio.ensure_future(sample) for sample in group]
        held: dict[Reward, list[Sample]] = {}
        scorings = [asyncio.ensure_future(self._score_when_ready(sample, held)) for sample in generations]
        try:
            samples = await asyncio.gather(*scorings)
        except BaseException:
            for task in (*scorings, *generations):
                # A second cancellation would interrupt the engine while it cleans up after the first.
                if not (isinstance(task, asyncio.Task) and task.cancelling()):
                    task.cancel()
            await asyncio.gather(*scorings, *generations, return_exceptions=True)
            raise
        for reward, members in held.items():
            await self._apply(reward, [sample for sample in samples if sample in members])
        return samples

    async def close(self) -> None:
        """End the workers and connections."""
        await self._catalog.close()

    async def _score_when_ready(self, generation: Awaitable[Sample], held: dict[Reward, list[Sample]]) -> Sample:
        sample = await generation
        if sample.status is Status.FAILED:
            return sample
        try:
            reward = self._catalog.choose(sample.metadata)
        except InputError as error:
            self._record(sample, Failure("InputError", str(error)))
            return sample
        if reward.grouped:
            held.setdefault(reward, []).append(sample)
        else:
            await self._apply(reward, [sample])
        return sample

    async def _apply(self, reward: Reward, samples: list[Sample]) -> None:
        try:
            async with self._slot():
                result = await reward(samples)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A reward can meet a CancelledError of its own, which must not pass for the group being cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            result = Failure.from_exception(error)
        outcomes: list[Outcome] = [result] * len(samples) if isinstance(result, Failure) else result
        for sample, outcome in zip(samples, outcomes, strict=True):
            self._record(sample, outcome)

    def _record(self, sample: Sample, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            sample.reward, sample.error = self._config.reward_error_penalty, str(outcome)
        else:
            sample.reward, sample.error = outcome, None

    def _slot(self) -> asyncio.Semaphore:
        # A semaphore belongs to one event loop, and a notebook may score under several in turn.
        loop = asyncio.get_running_loop()
        if self._slots is None or self._slots[0] is not loop:
            self._slots = (loop, asyncio.Semaphore(self._config.reward_concurrency))
        return self._slots[1]
