"""The reward reasoning_gym: the grader of the generator that made the prompt."""

from collections.abc import Sequence
from dataclasses import replace

from relax_core import InputError, Prompt, Sample
from relax_rollout.gym.generator import ENTRY_KEY, Entry
from relax_rollout.gym.grader import load_in_worker
from relax_rollout.rewards import answers, framing
from relax_rollout.rewards.outcome import Failure, Outcome, Score
from relax_rollout.rewards.pool import WorkerPool, WorkerTask
from relax_rollout.rewards.reward import Reward

_MAX_STORED_ANSWER = 200


class GymReward(Reward):
    """Most graders give partial credit. `acc` is 1 for full credit, and otherwise 0."""

    def __init__(self, *, boxed: bool, key: str | None, pool: WorkerPool, stops: Sequence[str]) -> None:
        self._boxed, self._exact, self._pool, self._stops = boxed, key == "acc", pool, stops
        self.settings = ("reward_timeout_score",) + ("reward_key",) * (key in ("score", "acc"))
        self._task = WorkerTask("the reasoning-gym grader", load_in_worker)

    def check(self, prompt: Prompt) -> None:
        if not isinstance(prompt.metadata.get(ENTRY_KEY), Entry):
            raise InputError("The reward reasoning_gym grades only the prompts of a reasoning-gym: source.")

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        answer = self._answer(sample)
        credit = await self._pool.run(self._task, (sample.metadata[ENTRY_KEY], answer)) if answer else 0.0
        if isinstance(credit, Failure):
            # Right answers are graded at once, but 9**9**9**9 never is. Leaving it out would let it go unpunished.
            return replace(credit, score=0.0) if credit.ran_too_long else credit
        correct = float(credit >= 1)
        score = Score(correct if self._exact else credit)
        score.extras = {"score": credit} if self._exact else {"acc": correct}
        score.answer = answer[:_MAX_STORED_ANSWER] or None
        score.answer_format = r"\boxed{...}" if self._boxed else "any text outside the thinking"
        return [score]

    def _answer(self, sample: Sample) -> str:
        text = framing.with_prefill(sample.prompt, framing.without_stop(sample.response, self._stops))
        text = framing.outside_thinking(sample.prompt, text)
        text = answers.last_tagged(text) or text
        return (answers.last_boxed(text) or ("" if self._boxed else text)).strip()
