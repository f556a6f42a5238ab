"""A built-in rule as a reward: graded on the spot, or in a worker when it takes algebra."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from relax_core.errors import InputError
from relax_core.sample import Prompt, Sample
from relax_rollout.rewards.answers import last_boxed
from relax_rollout.rewards.outcome import Failure, Outcome
from relax_rollout.rewards.pool import Task, WorkerPool
from relax_rollout.rewards.rules import RULES


class BuiltinReward:
    grouped = False

    def __init__(self, name: str, *, boxed: bool, key: str | None, pool: WorkerPool) -> None:
        self._name = name
        self._rule = replace(RULES[name], find=last_boxed) if boxed else RULES[name]
        if self._rule.signed and key not in (None, "score", "acc"):
            raise InputError(f"The reward {name} has the keys 'score' and 'acc', but --reward-key is '{key}'.")
        self._signed = self._rule.signed and key != "acc"
        self._pool = pool
        self._algebra = Task.of("math-verify", _load_algebra)

    def check(self, prompt: Prompt) -> None:
        try:
            self._rule.expected(prompt.label)
        except InputError as error:
            raise InputError(f"For the reward {self._name}, {error}.") from None

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        expected = self._rule.expected(sample.label)
        answer = self._rule.find(self._rule.scope(sample.response))
        credit = self._rule.compare(answer, expected) if answer else 0.0
        outcome: Outcome = await self._pool.run(self._algebra, (answer, expected)) if credit is None else credit
        if isinstance(outcome, Failure):
            return outcome
        return [2 * outcome - 1 if self._signed else outcome]


def _load_algebra() -> Callable[[tuple[str, str]], float]:
    from relax_rollout.rewards import symbolic

    return symbolic.load()
