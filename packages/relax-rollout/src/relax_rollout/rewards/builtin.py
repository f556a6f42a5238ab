"""A built-in rule as a reward: graded on the spot, or in a worker when it takes algebra."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from relax_core import InputError, Prompt, Sample
from relax_rollout.rewards.framing import without_stop
from relax_rollout.rewards.outcome import Failure, Outcome, Score
from relax_rollout.rewards.pool import Task, WorkerPool
from relax_rollout.rewards.rules import RULES
from relax_rollout.rewards.self_test import checked_algebra

_LONGEST_ON_THE_LOOP = 200
_LONGEST_KEPT = 200


class _NeedsAlgebraError(Exception):
    """The comparison has to be made again in a worker."""


class BuiltinReward:
    grouped = False

    def __init__(self, name: str, *, boxed: bool, key: str | None, pool: WorkerPool, stops: Sequence[str]) -> None:
        self._name = name
        self._rule = RULES[name].boxed() if boxed else RULES[name]
        if self._rule.signed and key not in (None, "score", "acc"):
            raise InputError(f"The reward {name} has the keys 'score' and 'acc', but --reward-key is '{key}'.")
        self.has_keys = self._rule.signed
        self._signed = self._rule.signed and key != "acc"
        self._pool = pool
        self._stops = stops
        self._algebra = Task.of("math-verify", _load_algebra)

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
        readings = self._rule.read(sample.prompt, without_stop(sample.response, self._stops))
        credit = await self._credit(readings, expected)
        if isinstance(credit, Failure):
            return credit
        score = Score(2 * credit - 1 if self._signed else credit)
        score.answer, score.answer_format = readings[0][:_LONGEST_KEPT] if readings else None, self._rule.looks_for
        return [score]

    async def _credit(self, readings: list[str], expected: list[str]) -> Outcome:
        if not self._rule.uses_algebra:
            return self._rule.credit(readings, expected)
        if sum(map(len, readings)) <= _LONGEST_ON_THE_LOOP:
            with suppress(_NeedsAlgebraError):
                return self._rule.credit(readings, expected, _defer)
        outcome: Outcome = await self._pool.run(self._algebra, (readings, expected))
        return outcome


def _defer(_answer: str, _label: str) -> bool:
    raise _NeedsAlgebraError


def _load_algebra() -> Callable[[tuple[list[str], list[str]]], float]:
    """A worker tests itself too, as on a cluster its machine may not be the one that made the plan."""
    algebra = checked_algebra()
    return lambda question: RULES["math"].credit(*question, algebra)
