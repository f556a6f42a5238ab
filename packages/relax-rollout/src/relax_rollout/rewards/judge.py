"""A model's verdict as a reward."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from relax_core import InputError, Message, Prompt, RunError, Sample, ServiceLostError, import_function
from relax_rollout.rewards.answers import last_boxed
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.framing import with_opening
from relax_rollout.rewards.outcome import Failure, Outcome, read_result
from relax_rollout.rewards.signature import check_parser, describe
from relax_rollout.rewards.verdicts import VerdictReader

Ask = Callable[[list[Message]], Awaitable[str]]

_SHOWN_CHARACTERS = 200


class JudgeReward:
    """It has no time limit: the judge's work is bounded in tokens, and how long it queues says nothing of a sample."""

    grouped = False

    def __init__(self, config: RewardConfig, ask: Ask, *, boxed: bool) -> None:
        from relax_rollout.rewards.judge_prompt import JudgePrompt  # Other runs and workers need no Jinja.

        if not config.genrm_model_path:
            raise InputError("The reward genrm needs a judge. Set --genrm-model-path.")
        self._ask = ask
        self._boxed = boxed
        self._key = config.reward_key
        self._prompt = JudgePrompt(config.genrm_template)
        self._parse: Callable[[str], Any] = VerdictReader(config.genrm_verdicts)
        self._wanted = " or ".join(config.genrm_verdicts)
        if config.genrm_parser_path:
            self._parse = check_parser(import_function(config.genrm_parser_path))
            self._wanted = f"that {describe(self._parse)} can read"

    def check(self, prompt: Prompt) -> None:
        self._prompt.render(replace(Sample.from_prompt(prompt), response="A response."))

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        if self._boxed:
            sample = replace(sample, response=last_boxed(with_opening(sample.prompt, sample.response)) or "")
        try:
            reply = await self._ask(self._prompt.render(sample))
        except ServiceLostError:
            raise
        except (InputError, RunError) as error:
            return Failure("judge", str(error))
        score = self._parse(reply)
        if score is None:
            shown = reply if len(reply) <= _SHOWN_CHARACTERS else "..." + reply[-_SHOWN_CHARACTERS:]
            return Failure("verdict", f"the judge's reply has no verdict ({self._wanted}): {shown!r}")
        return [read_result(score, describe(self._parse), self._key)]
