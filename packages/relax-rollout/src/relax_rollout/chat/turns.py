"""What a chat template writes around a turn, found by rendering short conversations."""

import re
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from relax_rollout.chat.template import ChatTemplate

_QUESTION, _THOUGHT, _ANSWER, _NEXT = "Probe0Question", "Probe0Thought", "Probe0Answer", "Probe0Next"
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)
_THINKING_TAG = re.compile(r"</?think>")


CALL_ENDS = ("<|call|>", "<|observation|>", "<|tool_response>")
"""The tokens with which gpt-oss, GLM and Gemma 4 wait for a tool's result, in place of their end of turn."""


class EndOfTurn(NamedTuple):
    """What ends the assistant's turn: tokens, or else a text for which the tokenizer has no token of its own."""

    token_ids: frozenset[int] = frozenset()
    text: str | None = None


def end_of_turn(template: ChatTemplate) -> EndOfTurn:
    """Empty if there is no template, or it marks no end."""
    last = _between(_rendered(template, _QUESTION, _ANSWER, reply=False), _ANSWER)
    earlier = _between(_rendered(template, _QUESTION, _ANSWER, _NEXT), _ANSWER, _NEXT)
    always_opens_a_reply = last == _between(_rendered(template, _QUESTION, _ANSWER), _ANSWER)
    # gpt-oss closes its reasoning with the token that closes an earlier turn, and then goes on.
    reasoned = _rendered(template, _QUESTION, _ANSWER, reply=False, reasoning_content=_THOUGHT)
    within_a_turn = _between(reasoned, _THOUGHT, _ANSWER)
    added = template.tokenizer.get_added_vocab() if last or earlier else {}
    tokens = sorted((token for token in added if token.strip() and token not in within_a_turn), key=len, reverse=True)
    token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    shared = common_prefix(last, earlier)
    if always_opens_a_reply:  # The shared text runs on into the next turn's header.
        shared = _first_marker(shared)
    if found := token.findall(shared):
        return EndOfTurn(frozenset([added[found[-1]]]))
    if shared.strip():
        return EndOfTurn(text=shared.strip())
    # OLMo 3 ends its last turn with another token than the rest, and in GLM only the next turn's header ends one.
    ends = [match[0] for text in (last, earlier) if (match := token.match(text.lstrip()))]
    text = _first_marker(earlier).rstrip()
    needs_text = text.strip() and not token.match(text.lstrip()) and text.strip() not in within_a_turn
    return EndOfTurn(frozenset(added[end] for end in ends), text if needs_text else None)


def call_end_tokens(template: ChatTemplate) -> set[int]:
    """The tokens that end a turn with tool calls, where the template has others for that than its end of turn."""
    markers = [marker for marker in CALL_ENDS if marker in template.source]
    added = template.tokenizer.get_added_vocab() if markers else {}
    return {added[marker] for marker in markers if marker in added}


class TemplatedText:
    """Recognizes a text prompt that has been through the template already."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.bos = str(getattr(template.tokenizer, "bos_token", None) or "")

    def matches(self, text: str) -> bool:
        """A question that merely quotes the template's markers is not such a text."""
        text = text.lstrip()
        body = text.removeprefix(self.bos).lstrip()
        if any(MARKER.fullmatch(opener) and body.startswith(opener) for opener in self._openers):
            return True
        if not (boundary := self._turn_boundary).strip():
            return False
        if body != text and _first_marker(boundary).strip() in body:
            return True
        _, found, after = text.rpartition(boundary)
        return bool(found) and (body.startswith(self._openers) or not _THINKING_TAG.sub("", after).strip())

    @cached_property
    def generation_prompt(self) -> str:
        """All that the template writes after the user's message."""
        return _between(_rendered(self._template, _QUESTION), _QUESTION)

    @cached_property
    def starts_with_bos(self) -> bool:
        return bool(self.bos) and _rendered(self._template, _QUESTION).startswith(self.bos)

    @cached_property
    def _turn_boundary(self) -> str:
        """What closes the user's turn and opens the assistant's, with thinking on or off."""
        answered = _between(_rendered(self._template, _QUESTION, _ANSWER, _NEXT), _QUESTION, _ANSWER)
        return _THINKING_TAG.split(common_prefix(self.generation_prompt, answered))[0].rstrip()

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The first word or marker after BOS, with and without a system message."""
        texts = (_rendered(self._template, _QUESTION), _rendered(self._template, _QUESTION, system=True))
        starts = (_PIECE.match(text.removeprefix(self.bos).lstrip()) for text in texts)
        return tuple(start[0] for start in starts if start and not start[0].startswith("Probe0"))


def _rendered(template: ChatTemplate, *turns: str, reply: bool = True, system: bool = False, **fields: Any) -> str:
    """Render alternating user and assistant turns, with `fields` in the last. Empty if the template refuses."""
    messages = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(turns)]
    messages[-1] |= fields
    leading = [{"role": "system", "content": "Probe0System"}] if system else []
    return template.try_render([*leading, *messages], reply=reply) if template.source else ""


def _between(text: str, start: str, end: str | None = None) -> str:
    after = text.partition(start)[2]
    return after if end is None else after.partition(end)[0] if end in after else ""


def common_prefix(one: str, other: str) -> str:
    """The common prefix of two texts. It never ends inside a word or a marker."""
    pairs = zip(_PIECE.findall(one), _PIECE.findall(other), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _first_marker(text: str) -> str:
    """The text up to the end of its first marker, or all of it."""
    return text[: marker.end()] if (marker := MARKER.search(text)) else text
