"""A generative reward model (GenRM): a judge's verdict as a reward."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from relax_core import InputError, Prompt, RunError, Sample, ServiceLostError, import_function
from relax_rollout.rewards import latex
from relax_rollout.rewards.answers import last_boxed
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.framing import after_thinking, with_prefill
from relax_rollout.rewards.judge_prompt import JudgePrompt
from relax_rollout.rewards.outcome import Failure, Outcome, read_result
from relax_rollout.rewards.reward import Ask, Reward
from relax_rollout.rewards.signature import check_parser, describe

_SHOWN_CHARACTERS = 200
_VERDICT_HEADING = re.compile(r"verdict(?:[ *\"']{0,4}:| is\b:?)|<verdict>", re.IGNORECASE)
_CLAUSE_END = r"[ *_`\"'\])]*(?:$|[\r\n(]|[.,;:!](?!\d)|(?<= )-|[\u2013\u2014])"


class JudgeReward(Reward):
    """It has no timeout: the judge's reply is bounded in tokens, and time in its queue is not a sample's fault."""

    uses_judge = True
    settings = ("reward_key",)

    def __init__(self, config: RewardConfig, ask: Ask, *, boxed: bool) -> None:
        if not config.genrm_model_path:
            raise InputError("The reward genrm needs a judge. Set --genrm-model-path.")
        self._ask = ask
        self._boxed = boxed
        self._key = config.reward_key
        self._prompt = JudgePrompt(config.genrm_template)
        self._parse: Callable[[str], Any] = partial(_read_verdict, config.genrm_verdicts)
        self._wanted = " or ".join(config.genrm_verdicts)
        if config.genrm_parser_path:
            self._parse = check_parser(import_function(config.genrm_parser_path))
            self._wanted = f"that {describe(self._parse)} can read"

    def check(self, prompt: Prompt) -> None:
        self._prompt.render(replace(Sample.from_prompt(prompt), response="A response."))

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        if self._boxed:
            sample = replace(sample, response=last_boxed(with_prefill(sample.prompt, sample.response)) or "")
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


def _read_verdict(scores: Mapping[str, float], reply: str) -> float | None:
    """A verdict must end its clause, so that "No doubt it is right" is not read as a no."""
    stated = _VERDICT_HEADING.split(after_thinking(with_prefill("", reply)))[-1]
    lines = "\n".join(map(latex.plain_text, stated.partition("</verdict>")[0].splitlines()))
    verdicts = "|".join(map(re.escape, sorted(scores, key=len, reverse=True)))
    found = re.match(f"({verdicts}){_CLAUSE_END}", lines.lstrip(" \t\r\n*_`\"'[(").lower())
    return scores[found[1]] if found else None
