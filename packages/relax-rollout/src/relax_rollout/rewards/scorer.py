"""Score a group's samples as they finish generating."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from relax_core import InputError, Prompt, Sample, ServiceLostError, Status, together
from relax_rollout.data.row import COLUMNS_KEY
from relax_rollout.rewards.config import JudgeConfig, RewardConfig
from relax_rollout.rewards.isolation import score_isolating
from relax_rollout.rewards.outcome import FAULT, SKIPPED, Failure, Outcome, Score, read_result
from relax_rollout.rewards.registry import RewardRegistry, Term
from relax_rollout.rewards.reward import Ask, Reward

logger = logging.getLogger(__name__)

_NO_JUDGE = "there is no judge without --genrm-model-path or --genrm-url"
_OFFLINE_COLUMNS = {"dpo": {"rejected"}, "sft": {"completion", "response", "output", "messages", "conversations"}}
_UNUSED = {
    "group_rm": "it is for a reward of your own",
    "rm_url": "it needs --rm-type remote_rm",
    "reward_key": "no reward of this run returns a dict",
    "reward_timeout_score": "no reward of this run has a time limit that a sample could exceed",
    "genrm_rubric": "it needs --rm-type genrm_rank",
    **dict.fromkeys(["genrm_template", "genrm_verdicts", "genrm_parser_path"], "it needs --rm-type genrm"),
}


@dataclass
class _Pending:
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
    arrives unscored. `gym_only` says that all the prompts are reasoning-gym's, so that `rm_type` is meant for them.
    """

    def __init__(
        self,
        config: RewardConfig,
        *,
        args: object = None,
        function: Callable[..., Any] | None = None,
        required: bool = True,
        agent_may_reward: bool = False,
        gym_only: bool = False,
    ) -> None:
        self._required = required
        self._agent_may_reward = agent_may_reward
        self._config = config
        self._warned_of_agent = False
        self._registry = RewardRegistry(config, args, function, gym_only=gym_only)
        self._semaphore: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def use_judge(self, ask: Ask) -> None:
        """Have the reward genrm get its replies from `ask`, which takes chat messages."""
        self._registry.ask = ask

    def check(self, prompts: Iterable[Prompt], *, complete: bool = True) -> None:
        """Raise InputError for the first prompt that could not be scored, or for a grader that fails its self-test.

        If these are the run's `complete` prompts, a judge that none of them uses is an error too.
        """
        judged = False
        for prompt in prompts:
            try:
                for term in self._choose(prompt.metadata, self._required and not self._agent_may_reward):
                    term.reward.check(prompt)
                    judged = judged or term.reward.uses_judge
            except InputError as error:
                row = prompt.metadata.get("row")
                place = (prompt.source or "The prompts") + ("" if row is None else f", row {row}")
                raise InputError(f"{place}: {error}") from error
        for reward in self._registry.rewards:
            reward.self_test()
        if complete and self._config.has_judge and not judged:
            setting = "genrm_url" if self._config.genrm_url else "genrm_model_path"
            raise InputError(
                f"{setting} is set, but no reward asks the judge. Set --rm-type genrm, or give it a part in "
                "reward_parts."
            )

    def reach_judge(self) -> None:
        """After `check`, raise InputError if a reward asks a judge at `genrm_url` that takes no connection."""
        if self._registry.remote_judge and any(reward.uses_judge for reward in self._registry.rewards):
            self._registry.remote_judge.reach()

    def covers(self, prompt: Prompt) -> bool:
        """Whether any reward would score a response to it."""
        return bool(self._registry.choose(prompt.metadata))

    def check_ranking(self, train: Iterable[Prompt], group_size: int, evaluated: Iterable[Prompt]) -> None:
        """After `check`, raise InputError where a ranking could teach or measure nothing."""
        choose = self._registry.choose
        if not any(reward.ranks for reward in self._registry.rewards):
            return
        if group_size == 1 and any(term.reward.ranks for prompt in train for term in choose(prompt.metadata)):
            raise InputError("The reward genrm_rank cannot rank a group of one. Raise n_samples_per_prompt.")
        for prompt in evaluated:
            if {term.reward.ranks for term in choose(prompt.metadata)} == {True}:
                raise InputError(
                    f"The evaluation set {prompt.source} has no reward but genrm_rank, whose mean is 0.5 for any "
                    "model. Give genrm_rank to the training source, as in prompt_data: [{path: FILE, rm_type: "
                    "genrm_rank}], and set another --rm-type for evaluation."
                )

    def unused_settings(self) -> dict[str, str]:
        """After `check`, the settings that no prompt's reward reads, each with the reason."""
        read = {name for reward in self._registry.rewards for name in reward.settings}
        unused = {name: reason for name, reason in _UNUSED.items() if name not in read}
        if not self._config.has_judge:
            return unused | dict.fromkeys(JudgeConfig.model_fields, _NO_JUDGE)
        return unused | ({} if self._config.genrm_url else {"genrm_model_name": "it needs --genrm-url"})

    async def score(self, group: Sequence[Awaitable[Sample]]) -> list[Sample]:
        """Return the samples in order, each with a `reward` or an `error`. One that has a reward keeps it.

        Only the awaitables' errors and the loss of the judge propagate.
        """
        generations = [asyncio.ensure_future(sample) for sample in group]
        scorings = [asyncio.ensure_future(self._score_when_ready(sample)) for sample in generations]
        try:
            entries = await asyncio.gather(*scorings)
        except BaseException:
            for task in (*scorings, *generations):
                # A second cancellation would interrupt the engine while it cleans up after the first.
                if not (isinstance(task, asyncio.Task) and task.cancelling()):
                    task.cancel()
            await asyncio.gather(*scorings, *generations, return_exceptions=True)
            raise
        for reward in dict.fromkeys(reward for entry in entries for reward in entry.rewards if reward.grouped):
            await self._apply(reward, [entry for entry in entries if reward in entry.rewards])
        for entry in entries:
            self._add_up(entry)
        return [entry.sample for entry in entries]

    async def close(self) -> None:
        """Stop the workers and close the connections."""
        await self._registry.close()

    def _choose(self, metadata: Mapping[str, Any], required: bool) -> list[Term]:
        terms = self._registry.choose(metadata)
        if required and not terms:
            lack = "The agent gave no reward" if self._agent_may_reward else "There is no reward"
            columns = {str(name).lower() for name in metadata.get(COLUMNS_KEY, ())}
            loss = next((loss for loss, names in _OFFLINE_COLUMNS.items() if columns & names), None)
            other = f" To learn the rows' own responses, set --loss-type {loss}." if loss else ""
            raise InputError(f"{lack}. Set --rm-type or --custom-rm-path, or rm_type in the metadata.{other}")
        return terms

    async def _score_when_ready(self, generation: Awaitable[Sample]) -> _Pending:
        entry = _Pending(sample := await generation)
        if sample.status is Status.FAILED:
            return entry
        if sample.reward is not None:
            if not self._warned_of_agent and self._registry.choose({}):
                self._warned_of_agent = True
                logger.warning(
                    "The agent has scored an episode itself. The run's reward applies only where it does not."
                )
            if isinstance(given := read_result(sample.reward, "the agent", None), Failure):
                self._fail(sample, given)
            else:
                sample.reward = float(given)
                sample.reward_extras = dict(getattr(given, "extras", sample.reward_extras))
            return entry
        try:
            entry.terms = self._choose(sample.metadata, self._required)
        except InputError as error:
            self._fail(sample, Failure("InputError", str(error)))
            return entry
        await together(self._apply(reward, [entry]) for reward in entry.rewards if not reward.grouped)
        return entry

    async def _apply(self, reward: Reward, entries: list[_Pending]) -> None:
        samples = [entry.sample for entry in entries]
        outcomes = await score_isolating(partial(self._call, reward), samples, independent=reward.independent)
        for entry, outcome in zip(entries, outcomes, strict=True):
            entry.outcomes[reward] = outcome

    async def _call(self, reward: Reward, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        try:
            async with self._concurrency_limit():
                result = await reward(samples)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A reward can raise a CancelledError of its own, which is a failure and not a cancellation of the group.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            if isinstance(error, ServiceLostError) and reward.uses_judge:
                raise
            result = Failure.from_exception(error)
        if isinstance(result, Failure) and result.ran_too_long and self._config.reward_timeout_score is not None:
            return replace(result, score=self._config.reward_timeout_score)
        return result

    def _add_up(self, entry: _Pending) -> None:
        if entry.terms is None:
            return
        sample, total, parts, faults = entry.sample, 0.0, {}, []
        applying = [term for term in entry.terms if getattr(entry.outcomes[term.reward], "kind", None) != SKIPPED]
        for reward, name, weight in applying or entry.terms:
            outcome = entry.outcomes[reward]
            if isinstance(outcome, Failure):
                detail = f"in the part {name}, {outcome.detail}" if name else outcome.detail
                if outcome.score is None:
                    self._fail(sample, replace(outcome, detail=detail))
                    return
                faults.append(detail if outcome.kind == FAULT else f"{outcome.kind}: {detail}")
                outcome = outcome.score
            total += weight * outcome
            if name:
                parts[name] = float(outcome)
        if isinstance(overflow := read_result(total, "the sum of the parts", None), Failure):
            self._fail(sample, overflow)
        else:
            sample.reward, sample.rewards, sample.error = total, parts, None
            sample.fault = "; ".join(faults) or None
            sample.reward_timed_out = any(getattr(each, "ran_too_long", False) for each in entry.outcomes.values())
            _set_details(sample, [(term.name, entry.outcomes[term.reward]) for term in applying])

    def _fail(self, sample: Sample, failure: Failure) -> None:
        sample.reward, sample.rewards, sample.error = self._config.reward_error_penalty, {}, str(failure)
        sample.fault, sample.reward_timed_out = None, False
        _set_details(sample, [])

    def _concurrency_limit(self) -> asyncio.Semaphore:
        # A semaphore belongs to one event loop, and a notebook may score under several in turn.
        loop = asyncio.get_running_loop()
        if self._semaphore is None or self._semaphore[0] is not loop:
            self._semaphore = (loop, asyncio.Semaphore(self._config.reward_concurrency))
        return self._semaphore[1]


def _set_details(sample: Sample, outcomes: Sequence[tuple[str, Outcome]]) -> None:
    """Copy each part's extras to the sample, with the answer that the first built-in grader extracted."""
    scores = [(name, outcome) for name, outcome in outcomes if isinstance(outcome, Score)]
    sample.reward_extras = {
        f"{name}/{key}" if name else key: value for name, score in scores for key, value in score.extras.items()
    }
    graded = next((score for _, score in scores if score.answer_format), Score())
    sample.answer, sample.answer_format = graded.answer, graded.answer_format
