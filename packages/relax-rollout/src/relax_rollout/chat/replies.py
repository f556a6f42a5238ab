"""The text that a model has to write for an assistant message, under any chat template.

A template shows a finished conversation, which is not always what the model saw and wrote: it may drop the thinking,
move the system message, or open a reply with more than it keeps. So a reply is always paired with the prompt that
generation would give.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from relax_core import InputError, Message
from relax_rollout.chat.fallbacks import calls_of
from relax_rollout.chat.probes import REASONING_FIELDS
from relax_rollout.chat.template import Tools
from relax_rollout.chat.thinking import THINKING_TAGS
from relax_rollout.chat.turns import MARKER, call_end_tokens
from relax_rollout.data.rendering import ChatRenderer

_THOUGHT, _ANSWER = "Probe0Thought", "Probe0Answer"
_OPEN = "|".join(map(re.escape, THINKING_TAGS))
_CLOSE = "|".join(map(re.escape, THINKING_TAGS.values()))
_EMPTY_THINKING_AT_END = re.compile(rf"(?:(?P<open>{_OPEN})\s*)?(?P<close>{_CLOSE})?\s*$")
_LEADING_THINKING = re.compile(rf"\s*(?:(?:{_OPEN})(.*?))?(?:{_CLOSE})\s*", re.DOTALL)
_TAIL = 200


class ReplyRenderer:
    def __init__(self, render: ChatRenderer, eos_token: str) -> None:
        self._render, self._eos = render, eos_token
        self._fields = [name for name in REASONING_FIELDS if re.search(rf"[.'\"]{name}\b", render.template.source)]

    def with_reasoning_fields(self, message: Message) -> Message:
        """Put an assistant's reasoning where this template looks for it, if it looks for any."""
        if not (self._fields and message["role"] == "assistant" and isinstance(message["content"], str)):
            return message
        thinking, answer = self._split_thinking(message)
        return answer | dict.fromkeys(self._fields, thinking) if thinking else answer

    def __call__(self, history: Sequence[Message], message: Message, tools: Tools, prompt: str) -> str:
        """What follows `prompt`, the rendered `history`, up to and with the token that ends the turn."""
        thinking, answer = self._split_thinking(message)
        whole = self._render([*history, message], tools, add_generation_prompt=False)
        if whole.startswith(prompt) and thinking in whole[len(prompt) :]:
            return self.ended(whole[len(prompt) :], has_calls=bool(calls_of(message)))
        tail = _EMPTY_THINKING_AT_END.search(prompt, max(0, len(prompt) - _TAIL))
        assert tail is not None
        if self._fields and not thinking and tail["open"] and not tail["close"]:
            # The template knows how a block is closed, but shows only one that has something in it.
            thoughtful = answer | dict.fromkeys(self._fields, _THOUGHT)
            return self(history, thoughtful, tools, prompt).replace(_THOUGHT, "", 1)
        stem = prompt[: tail.start()] if tail[0].strip() else prompt
        whole = self._render([*history, answer], tools, add_generation_prompt=False) if thinking else whole
        body = whole[len(stem) :] if whole.startswith(stem) else self._after_header(history, tools, stem, whole)
        if block := _LEADING_THINKING.match(body):
            body = body[block.end() :]
        return self.ended(self._thinking(thinking, tail) + body, has_calls=bool(calls_of(message)))

    def ended(self, text: str, *, has_calls: bool = False) -> str:
        """`text` up to its end of turn, which is added if it has none."""
        text = text.removesuffix(self._after_end)
        if text.rstrip().endswith(self._ends):
            return text.rstrip()
        return text + (self._call_ends if has_calls and self._call_ends else self._ends)[0]

    def _split_thinking(self, message: Message) -> tuple[str, dict[str, Any]]:
        """The reasoning, from a field or from the start of the content, and the message without it."""
        thinking, content = next(filter(None, map(message.get, REASONING_FIELDS)), ""), message["content"]
        if block := _LEADING_THINKING.match(content):
            thinking, content = thinking or block[1] or "", content[block.end() :]
        elif (close := re.search(_CLOSE, content)) and close[0] in self._render.template.source:
            # Where the prompt opens the block, the replies that a model wrote lack its tag.
            thinking, content = content[: close.start()], content[close.end() :].lstrip()
        answer = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        return str(thinking).strip(), answer | {"content": content}

    def _thinking(self, thinking: str, tail: re.Match[str]) -> str:
        """The reasoning, for a template that does not show it where the prompt leaves off."""
        if tail["close"]:
            if thinking:
                raise InputError(
                    "a reply has reasoning, but the chat template turns thinking off. Turn it on with "
                    """--apply-chat-template-kwargs '{"enable_thinking": true}', or remove the reasoning."""
                )
            return ""
        if tail["open"]:
            return f"{thinking}\n{THINKING_TAGS[tail['open']]}\n\n"
        if not thinking:
            return ""
        opening = next((tag for tag in THINKING_TAGS if tag in self._render.template.source), "<think>")
        self._render.note(f"a reply's reasoning, which it drops, is trained inside {opening}")
        return f"{opening}\n{thinking}\n{THINKING_TAGS[opening]}\n\n"

    def _after_header(self, history: Sequence[Message], tools: Tools, stem: str, whole: str) -> str:
        """For a template that renders the history differently once a reply follows it."""
        probed = self._render(
            [*history, {"role": "assistant", "content": _ANSWER}], tools, add_generation_prompt=False
        )
        header = probed.rpartition(_ANSWER)[0]
        markers = MARKER.findall(stem[-_TAIL:]) or stem.split()[-1:]
        if markers and markers[-1] in header:
            start = header.rindex(markers[-1]) + len(markers[-1])
            if whole.startswith(header[:start]):
                return whole[start:].removeprefix(stem.rpartition(markers[-1])[2])
        raise InputError(
            "the chat template does not show where the assistant's reply begins. Give another with --chat-template."
        )

    @cached_property
    def _call_ends(self) -> tuple[str, ...]:
        return self._spelled(call_end_tokens(self._render.template))

    @cached_property
    def _ends(self) -> tuple[str, ...]:
        """The first is the one that ends a reply without calls."""
        end = self._render.end_of_turn
        usual = (*self._spelled(end.token_ids), *filter(None, [end.text])) or (self._eos,)
        return (*usual, *self._call_ends)

    @cached_property
    def _after_end(self) -> str:
        """What the template writes after a last turn's end, such as a line break."""
        turns = [{"role": "user", "content": "Probe0Question"}, {"role": "assistant", "content": _ANSWER}]
        ending = self._render.template.try_render(turns, reply=False).partition(_ANSWER)[2]
        end = re.search("|".join(map(re.escape, self._ends)), ending)
        return ending[end.end() :] if end else ""

    def _spelled(self, tokens: frozenset[int] | set[int]) -> tuple[str, ...]:
        return tuple(str(self._render.template.tokenizer.decode([token])) for token in sorted(tokens))
