"""A judge that compares a whole group in one call, and needs no labels."""

from collections import Counter
from collections.abc import Sequence
from random import Random
from statistics import fmean

from relax_core import InputError, RunError, Sample, ServiceLostError, seed_of, together
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.judge import no_verdict
from relax_rollout.rewards.outcome import SKIPPED, Failure, Outcome, with_extras
from relax_rollout.rewards.ranking_prompt import RankingQuestion, Transcript, transcripts
from relax_rollout.rewards.reward import Ask, Reward


class RankingReward(Reward):
    """A sample's reward is the share of the others that it beats, with a tie as half.

    The judge's own scores mean nothing outside their call. This share does, so a group can be split into several.
    """

    grouped = uses_judge = ranks = True
    independent = False
    settings = ("genrm_rubric",)

    def __init__(self, config: RewardConfig, ask: Ask, seed: int) -> None:
        if not config.has_judge:
            raise InputError("The reward genrm_rank needs a judge. Set --genrm-model-path or --genrm-url.")
        self._ask, self._rubric, self._seed = ask, config.genrm_rubric, seed

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        if len(samples) == 1:
            return Failure(SKIPPED, "genrm_rank has no other sample to rank this one against")
        task, responses = transcripts(samples)
        ranking = _Ranking(self._ask, self._rubric, task, responses, f"{self._seed}/{samples[0].group_id}")
        await ranking.run()
        return [ranking.outcome(response) for response in responses]


class _Ranking:
    """The calls for one group. Equal responses are shown once, and so always tie."""

    def __init__(self, ask: Ask, rubric: str | None, task: Transcript, responses: list[Transcript], key: str) -> None:
        self._ask, self._rubric, self._task = ask, rubric, task
        self._copies = Counter(responses)
        self._key = f"{key}/{seed_of(ascii([task, responses]))}"
        self._results: dict[Transcript, Outcome] = {}
        self._judge_is_down = False

    def outcome(self, response: Transcript) -> Outcome:
        return 0.5 if len(self._copies) == 1 else self._results[response]

    async def run(self) -> None:
        responses = list(self._copies)
        Random(self._key).shuffle(responses)
        await self._in_halves(responses)
        # What is left was alone in its half, or beside the cause of the trouble.
        ranked = [response for response in responses if self._is_ranked(response)]
        for response in responses:
            others = [other for other in responses if other != response]
            shortest = sorted(others, key=lambda other: len(str(other)))[:2]
            for other in dict.fromkeys([*ranked[:1], *shortest]):
                if not (self._is_ranked(response) or self._judge_is_down or len(responses) == 2):
                    await self._compare([response, other])

    async def _in_halves(self, responses: list[Transcript]) -> None:
        """Split what is too long for the judge, or confuses it."""
        if len(responses) > 1 and not self._judge_is_down and not await self._compare(responses):
            middle = len(responses) // 2
            await together(map(self._in_halves, (responses[:middle], responses[middle:])))

    async def _compare(self, responses: list[Transcript]) -> bool:
        """Give an outcome to each response that is not ranked yet. False if the call failed."""
        rng = Random(f"{self._key}/{seed_of(ascii(responses))}")
        shown = rng.sample(responses, len(responses))  # Judges favour some positions.
        scores = await self._scores(RankingQuestion(self._task, shown, self._rubric, rng))
        for index, response in enumerate(shown):
            if self._is_ranked(response):
                continue
            if isinstance(scores, Failure):
                self._results[response] = scores
                continue
            own = scores[index]
            wins = [(own > score) + (own == score) / 2 for score in scores]
            share = fmean(wins, [self._copies[other] - (other == response) for other in shown])
            self._results[response] = with_extras(share, {"judge_score": own})
        return not isinstance(scores, Failure)

    async def _scores(self, question: RankingQuestion) -> list[float] | Failure:
        try:
            reply = await self._ask(question.messages)
        except ServiceLostError:
            raise
        except (InputError, RunError) as error:
            self._judge_is_down |= isinstance(error, RunError)
            return Failure("judge", str(error))
        scores = question.read(reply)
        found = [score for score in scores if score is not None]
        return found if len(found) == len(scores) else no_verdict(reply, "a line 'ID: SCORE' for each response")

    def _is_ranked(self, response: Transcript) -> bool:
        return isinstance(self._results.get(response), float)
