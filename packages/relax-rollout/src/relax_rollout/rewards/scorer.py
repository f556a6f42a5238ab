"""Score a group's samples as they finish generating."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relax_core import InputError, Prompt, Sample, ServiceLostError, Status, together
from relax_rollout.rewards.catalog import Catalog, Reward, Term
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.judge import Ask, JudgeReward
from relax_rollout.rewards.outcome import SKIPPED, Failure, Outcome, Score, read_result

logger = logging.getLogger(__name__)


@dataclass
class _Sheet:
    """A sample's scores so far. `terms` is None for one that is not to be scored."""

    sample: Sample
    terms: list[Term] | None = None
    outcomes: dict[Reward, Outcome] = field(default_factory=dict)

    @property
    def rewards(self) -> list[Reward]:
        return list(dict.fromkeys(term.reward for term in self.terms or ()))


class Rewards:
    """A `Scorer`. Building one checks the config and starts nothing.

    `args` is the first argument of the user's functions. `function` is a reward given as an object, and takes
    the place of the config's. A row's metadata may name its own `rm_type` or `custom_rm_path`. Unless a
    reward is `required`, rows with none score 0. With `agent_may_reward`, such a row fails only if its sample
    arrives unscored.
    """

    def __init__(
        self,
        config: RewardConfig,
        *,
        args: object = None,
        function: Callable[..., Any] | None = None,
        required: bool = True,
        agent_may_reward: bool = False,
    ) -> None:
        self._required = required
        self._agent_may_reward = agent_may_reward
        self._config = config
        self._warned_of_agent = False
        self._catalog = Catalog(config, args, function)
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def use_judge(self, ask: Ask) -> None:
        """Have the reward genrm get its replies from `ask`, which takes chat messages."""
        self._catalog.ask = ask

    def check(self, prompts: Iterable[Prompt], *, complete: bool = True) -> None:
        """Raise InputError for the first prompt that could not be scored, or for a grader that fails its self-test.

        If these are the run's `complete` prompts, a judge that none of them uses is an error too.
        """
        judged = False
        for prompt in prompts:
            try:
                for term in self._choose(prompt.metadata, self._required and not self._agent_may_reward):
                    term.reward.check(prompt)
                    judged = judged or isinstance(term.reward, JudgeReward)
            except InputError as error:
                row = prompt.metadata.get("row")
                place = (prompt.source or "The prompts") + ("" if row is None else f", row {row}")
                raise InputError(f"{place}: {error}") from error
        self._catalog.self_test()
        if complete and self._config.genrm_model_path and not judged:
            raise InputError(
                "genrm_model_path is set, but no reward asks the judge. Set --rm-type genrm, or give it a part in "
                "reward_parts."
            )

    def unused_settings(self) -> dict[str, str]:
        """After `check`: why each setting that no prompt's reward reads has no effect."""
        return self._catalog.unused_settings()

    async def score(self, group: Sequence[Awaitable[Sample]]) -> list[Sample]:
        """Return the samples in order, each with a `reward` or an `error`. One that has a reward keeps it.

        Only the awaitables' errors and the loss of the judge propagate.
        """
        generations = [asyncio.ensure_future(sample) for sample in group]
        scorings = [asyncio.ensure_future(self._score_when_ready(sample)) for sample in generations]
        try:
            sheets = await asyncio.gather(*scorings)
        except BaseException:
            for task in (*scorings, *generations):
                # A second cancellation would interrupt the engine while it cleans up after the first.
                if not (isinstance(task, asyncio.Task) and task.cancelling()):
                    task.cancel()
            await asyncio.gather(*scorings, *generations, return_exceptions=True)
            raise
        for reward in dict.fromkeys(reward for sheet in sheets for reward in sheet.rewards if reward.grouped):
            await self._apply(reward, [sheet for sheet in sheets if reward in sheet.rewards])
        for sheet in sheets:
            self._add_up(sheet)
        return [sheet.sample for sheet in sheets]

    async def close(self) -> None:
        """End the workers and connections."""
        await self._catalog.close()

    def _choose(self, metadata: Mapping[str, Any], required: bool) -> list[Term]:
        terms = self._catalog.choose(metadata)
        if required and not terms:
            lack = "The agent gave no reward" if self._agent_may_reward else "There is no reward"
            raise InputError(f"{lack}. Set --rm-type or --custom-rm-path, or rm_type in the metadata.")
        return terms

    async def _score_when_ready(self, generation: Awaitable[Sample]) -> _Sheet:
        sheet = _Sheet(sample := await generation)
        if sample.status is Status.FAILED:
            return sheet
        if sample.reward is not None:
            if not self._warned_of_agent and self._catalog.choose({}):
                self._warned_of_agent = True
                logger.warning(
                    "The agent has scored an episode itself. The run's reward applies only where it does not."
                )
            if isinstance(given := read_result(sample.reward, "the agent", None), Failure):
                self._fail(sample, given)
            else:
                sample.reward, sample.reward_extras = (
                    float(given),
                    dict(getattr(given, "extras", sample.reward_extras)),
                )
            return sheet
        try:
            sheet.terms = self._choose(sample.metadata, self._required)
        except InputError as error:
            self._fail(sample, Failure("InputError", str(error)))
            return sheet
        await together(self._apply(reward, [sheet]) for reward in sheet.rewards if not reward.grouped)
        return sheet

    async def _apply(self, reward: Reward, sheets: list[_Sheet]) -> None:
        try:
            async with self._slot():
                result = await reward([sheet.sample for sheet in sheets])
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A reward can meet a CancelledError of its own, which must not pass for the group being cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            if isinstance(error, ServiceLostError) and isinstance(reward, JudgeReward):
                raise
            result = Failure.from_exception(error)
        outcomes: list[Outcome] = [result] * len(sheets) if isinstance(result, Failure) else result
        for sheet, outcome in zip(sheets, outcomes, strict=True):
            sheet.outcomes[reward] = outcome

    def _add_up(self, sheet: _Sheet) -> None:
        if sheet.terms is None:
            return
        sample, total, parts = sheet.sample, 0.0, {}
        applying = [term for term in sheet.terms if getattr(sheet.outcomes[term.reward], "kind", None) != SKIPPED]
        for reward, name, weight in applying or sheet.terms:
            outcome = sheet.outcomes[reward]
            if isinstance(outcome, Failure):
                self._fail(
                    sample, replace(outcome, detail=f"in the part {name}, {outcome.detail}") if name else outcome
                )
                return
            total += weight * outcome
            if name:
                parts[name] = float(outcome)
        if isinstance(overflow := read_result(total, "the sum of the parts", None), Failure):
            self._fail(sample, overflow)
        else:
            sample.reward, sample.rewards, sample.error = total, parts, None
            _keep_details(sample, [(term.name, sheet.outcomes[term.reward]) for term in applying])

    def _fail(self, sample: Sample, failure: Failure) -> None:
        sample.reward, sample.rewards, sample.error = self._config.reward_error_penalty, {}, str(failure)
        _keep_details(sample, [])

    def _slot(self) -> asyncio.Semaphore:
        # A semaphore belongs to one event loop, and a notebook may score under several in turn.
        loop = asyncio.get_running_loop()
        if self._slots is None or self._slots[0] is not loop:
            self._slots = (loop, asyncio.Semaphore(self._config.reward_concurrency))
        return self._slots[1]


def _keep_details(sample: Sample, outcomes: Sequence[tuple[str, Outcome]]) -> None:
    """Put what the named parts said beside their numbers on the sample. Its answer is the first built-in grader's."""
    scores = [(name, outcome) for name, outcome in outcomes if isinstance(outcome, Score)]
    sample.reward_extras = {
        f"{name}/{key}" if name else key: value for name, score in scores for key, value in score.extras.items()
    }
    graded = next((score for _, score in scores if score.answer_format), Score())
    sample.answer, sample.answer_format = graded.answer, graded.answer_format
