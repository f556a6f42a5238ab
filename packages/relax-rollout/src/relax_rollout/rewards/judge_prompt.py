"""Render the judge's prompt from its template."""

from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from relax_core import InputError, Message, Sample, suggest
from relax_rollout.rewards.judge_config import JudgeMessage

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


class JudgePrompt:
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
            "prompt": _text(questions[-1]) if questions else sample.prompt,
            "response": sample.response,
            "metadata": sample.metadata,
            "messages": [{**message, "content": _text(message.get("content"))} for message in sample.messages],
            "turns": sample.turns,
        }
        if sample.label is not None:
            values["label"] = sample.label
        try:
            return [{"role": role, "content": template.render(values)} for role, template in self._messages]
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"genrm_template cannot be filled in: {error}.") from None


def _text(content: Any) -> str:
    """The judge reads text only, so a media part becomes its type in brackets, such as [image]."""
    if isinstance(content, list | tuple):
        return "".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    return str(content or "")
