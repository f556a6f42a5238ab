"""A built-in rule as a reward: graded on the event loop, or in a worker when it needs symbolic math."""

from collections.abc import Sequence
from contextlib import suppress

from relax_core import InputError, Prompt, Sample
from relax_rollout.rewards.algebra import checked_algebra, load_in_worker
from relax_rollout.rewards.framing import without_stop
from relax_rollout.rewards.outcome import Failure, Outcome, Score
from relax_rollout.rewards.pool import WorkerPool, WorkerTask
from relax_rollout.rewards.reward import Reward
from relax_rollout.rewards.rules import RULES

_MAX_INLINE_CHARACTERS = 200
_MAX_STORED_ANSWER = 200


class _NeedsAlgebraError(Exception):
    """The comparison has to be made again in a worker."""


class BuiltinReward(Reward):
    def __init__(self, name: str, *, boxed: bool, key: str | None, pool: WorkerPool, stops: Sequence[str]) -> None:
        self._name = name
        self._rule = RULES[name].boxed() if boxed else RULES[name]
        if self._rule.signed and key not in (None, "score", "acc"):
            raise InputError(f"The reward {name} has the keys 'score' and 'acc', but --reward-key is '{key}'.")
        self.settings = ("reward_key",) if self._rule.signed else ()
        self._signed = self._rule.signed and key != "acc"
        self._pool = pool
        self._stops = stops
        self._algebra = WorkerTask.of("math-verify", load_in_worker)

    def self_test(self) -> None:
        if self._rule.uses_algebra:
            checked_algebra()

    def check(self, prompt: Prompt) -> None:
        try:
            self._rule.expected(prompt.label)
        except InputError as error:
            raise InputError(f"For the reward {self._name}, {error}.") from None

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        expected = self._rule.expected(sample.label)
        candidates = self._rule.read(sample.prompt, without_stop(sample.response, self._stops))
        credit = await self._credit(candidates, expected)
        if isinstance(credit, Failure):
            return credit
        score = Score(2 * credit - 1 if self._signed else credit)
        score.answer = candidates[0][:_MAX_STORED_ANSWER] if candidates else None
        score.answer_format = self._rule.looks_for
        return [score]

    async def _credit(self, candidates: list[str], expected: list[str]) -> Outcome:
        if not self._rule.uses_algebra:
            return self._rule.credit(candidates, expected)
        if sum(map(len, candidates)) <= _MAX_INLINE_CHARACTERS:
            with suppress(_NeedsAlgebraError):
                return self._rule.credit(candidates, expected, _defer)
        outcome: Outcome = await self._pool.run(self._algebra, (candidates, expected))
        return outcome


def _defer(_answer: str, _label: str) -> bool:
    raise _NeedsAlgebraError
