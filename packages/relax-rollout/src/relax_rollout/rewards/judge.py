"""A generative reward model (GenRM): a judge's verdict as a reward."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from relax_core import InputError, Message, Prompt, RunError, Sample, ServiceLostError, import_function, suggest
from relax_rollout.rewards import latex
from relax_rollout.rewards.answers import last_boxed
from relax_rollout.rewards.config import JudgeMessage, RewardConfig
from relax_rollout.rewards.framing import after_thinking, with_prefill
from relax_rollout.rewards.outcome import Failure, Outcome, read_result
from relax_rollout.rewards.reward import Ask, Reward
from relax_rollout.rewards.signature import accepts, describe, is_async

_DEFAULT_TEMPLATE = """\
Decide whether the response answers the question correctly.

Question:
{{ prompt }}
{% if label is defined %}
Reference answer:
{{ label }}
{% endif %}
Response:
{{ response }}

End your reply with "Verdict: yes" if the response is correct, or "Verdict: no" if it is not."""
_VARIABLES = ("prompt", "response", "label", "metadata", "messages", "turns")
_SHOWN_CHARACTERS = 200
_VERDICT_HEADING = re.compile(r"verdict(?:[ *\"']{0,4}:| is\b:?)|<verdict>", re.IGNORECASE)
_CLAUSE_END = r"[ *_`\"'\])]*(?:$|[\r\n(]|[.,;:!](?!\d)|(?<= )-|[\u2013\u2014])"


class JudgeReward(Reward):
    """A local judge has no timeout: its reply is bounded in tokens, and time in its queue is not a sample's fault."""

    uses_judge = True
    settings = ("reward_key", "genrm_template", "genrm_verdicts", "genrm_parser_path")

    def __init__(self, config: RewardConfig, ask: Ask, *, boxed: bool) -> None:
        if not config.has_judge:
            raise InputError("The reward genrm needs a judge. Set --genrm-model-path or --genrm-url.")
        self._ask = ask
        self._boxed = boxed
        self._key = config.reward_key
        self._prompt = _JudgePrompt(config.genrm_template)
        self._parse: Callable[[str], Any] = partial(_read_verdict, config.genrm_verdicts)
        self._wanted = " or ".join(config.genrm_verdicts)
        if config.genrm_parser_path:
            self._parse = import_function(config.genrm_parser_path)
            if is_async(self._parse) or accepts(self._parse, 1) is False:
                raise InputError(f"genrm_parser_path: {describe(self._parse)} must be a plain function of (reply).")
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
            return no_verdict(reply, self._wanted)
        return [read_result(score, describe(self._parse), self._key)]


def no_verdict(reply: str, wanted: str) -> Failure:
    shown = reply if len(reply) <= _SHOWN_CHARACTERS else "..." + reply[-_SHOWN_CHARACTERS:]
    return Failure("verdict", f"the judge's reply has no verdict ({wanted}): {shown!r}")


class _JudgePrompt:
    """Only the user's template is Jinja. The values that fill it in, such as the response, are never evaluated."""

    def __init__(self, template: str | list[JudgeMessage] | None) -> None:
        if not isinstance(template, list):
            template = [JudgeMessage(role="user", content=template or _DEFAULT_TEMPLATE)]
        environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
        self._messages: list[tuple[str, Template]] = []
        used: set[str] = set()
        for number, message in enumerate(template, start=1):
            try:
                used |= meta.find_undeclared_variables(environment.parse(message.content))
                self._messages.append((message.role, environment.from_string(message.content)))
            except TemplateSyntaxError as error:
                raise InputError(f"genrm_template, message {number}, line {error.lineno}: {error.message}") from None
        if unknown := sorted(used.difference(_VARIABLES)):
            raise InputError(f"genrm_template uses '{unknown[0]}'. {suggest(unknown[0], _VARIABLES)}")
        if not used & {"response", "turns"}:
            raise InputError("genrm_template never shows the judge the response. Put {{ response }} in its text.")

    def render(self, sample: Sample) -> list[Message]:
        questions = [message["content"] for message in sample.messages if message["role"] == "user"]
        values = {
            "prompt": text_of(questions[-1]) if questions else sample.prompt,
            "response": sample.response,
            "metadata": sample.metadata,
            "messages": [{**message, "content": text_of(message.get("content"))} for message in sample.messages],
            "turns": sample.turns,
        }
        if sample.label is not None:
            values["label"] = sample.label
        try:
            return [{"role": role, "content": template.render(values)} for role, template in self._messages]
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"genrm_template cannot be filled in: {error}.") from None


def text_of(content: Any) -> str:
    """The judge reads text only, so a media part becomes its type in brackets, such as [image]."""
    if isinstance(content, list | tuple):
        return "".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    return str(content or "")


def _read_verdict(scores: Mapping[str, float], reply: str) -> float | None:
    """A verdict must end its clause, so that "No doubt it is right" is not read as a no."""
    stated = _VERDICT_HEADING.split(after_thinking(with_prefill("", reply)))[-1]
    lines = "\n".join(map(latex.plain_text, stated.partition("</verdict>")[0].splitlines()))
    verdicts = "|".join(map(re.escape, sorted(scores, key=len, reverse=True)))
    found = re.match(f"({verdicts}){_CLAUSE_END}", lines.lstrip(" \t\r\n*_`\"'[(").lower())
    return scores[found[1]] if found else None
