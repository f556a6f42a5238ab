"""How this model's conversations are spelled, as text and as tokens."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from relax_core import EpisodeError, InputError, Media, Message, on_device
from relax_rollout.agents import calls
from relax_rollout.agents.calls import Call
from relax_rollout.agents.content import File, files_of
from relax_rollout.chat.fallbacks import HOW_TO_CALL
from relax_rollout.chat.template import Tools
from relax_rollout.chat.turns import shared_start
from relax_rollout.data import Data
from relax_rollout.media import MediaEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE_CALL = {"name": "probe_tool", "arguments": {"word": "probe_word"}}
_PROBE_SCHEMA = {
    "name": "probe_tool",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
}
_PROBE_TOOL = {"type": "function", "function": _PROBE_SCHEMA}
_UNKNOWN_SYNTAX = (
    "Cannot tell from the chat template how the model spells a tool call. Set --tool-call-parser to hermes, llama3 "
    "or your own function."
)
_THINKING_TAG = re.compile(r"\s*(</?think>)\s*")


class ChatFormat:
    """`parser` names the syntax of calls, or is None where replies hold none.

    `tool_problem` says why tools cannot be used with this template, if they cannot.
    """

    def __init__(
        self, data: Data, tokenizer: "PreTrainedTokenizerBase", stop_token_ids: Collection[int], parser: str | None
    ) -> None:
        self._data, self._tokenizer = data, tokenizer
        # A stop token that stays in the reply's text, such as Qwen's </tool_call>, does not end the message.
        silent = [token for token in stop_token_ids if not tokenizer.decode([token], skip_special_tokens=True)]
        ending = {*silent, *data.render.end_of_turn.token_ids}
        self.end_tokens = {token: str(tokenizer.decode([token])) for token in ending}
        self._ends_in_text = [*self.end_tokens.values(), *filter(None, [data.render.end_of_turn.text])]
        ends = sorted(filter(None, self.end_tokens.values()), key=len, reverse=True)
        self.end_of_turn = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._parse = calls.load_parser(parser) if parser and parser != "auto" else calls.no_calls
        self._template_spells_calls = data.render.spells_calls
        self.tool_problem = self._probe_tools(parser) if parser else None

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        if files_of(messages):
            self._media_encoder()  # Its error says more than a text model's template would.
        try:
            return self._data.render(
                list(map(self._without_repeated_calls, messages)), tools, add_generation_prompt=True
            )
        except InputError as error:
            raise EpisodeError(f"template: {error}") from error

    async def encode(self, text: str, files: Sequence[File]) -> tuple[list[int], tuple[Media, ...]]:
        if not files:
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]), ()
        try:
            tokens, media = await on_device(self._media_encoder().encode, text, files)
        except InputError as error:
            raise EpisodeError(f"media: {error}") from error
        return list(tokens), tuple(media)

    def without_end(self, text: str) -> str:
        """An end of turn that is no special token stays in a reply's text, and is no part of the message."""
        return next((text.removesuffix(end) for end in self._ends_in_text if end and text.endswith(end)), text)

    def read(self, text: str) -> tuple[str, Sequence[Call]]:
        """A reply as a message's content and calls. Raises ValueError for a call that cannot be read."""
        content, found = self._parse(text)
        return content if found and self._template_spells_calls else text, found

    def says_the_same(self, one: str, other: str) -> bool:
        """Whether two replies differ at most in the spelling of their calls, and in spaces that templates trim."""
        return self._meaning(one) == self._meaning(other)

    def _media_encoder(self) -> MediaEncoder:
        if self._data.media is None:
            raise EpisodeError("media: a message holds a picture, and this model reads only text")
        return self._data.media

    def _meaning(self, text: str) -> tuple[str, Sequence[Call]]:
        try:
            content, found = self.read(text)
        except ValueError:
            content, found = text, []
        return _THINKING_TAG.sub(r"\1", content).strip(), found

    def _without_repeated_calls(self, message: Message) -> Message:
        """Where the template has no syntax for calls, the model's own stay in its text as it wrote them."""
        content = message["content"]
        if self._template_spells_calls or not message.get("tool_calls") or not isinstance(content, str):
            return message
        if not self._meaning(content)[1]:
            return message
        return {key: value for key, value in message.items() if key != "tool_calls"}

    def _probe_tools(self, parser: str) -> str | None:
        """Have the template spell a call, and see that the parser reads it back."""
        render = partial(self._data.render.for_probes(), tools=[_PROBE_TOOL], add_generation_prompt=True)
        asked = {"role": "user", "content": "Hello."}
        call = {"id": "probe0000", "type": "function", "function": _PROBE_CALL}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe_tool", "content": "probe_result"}
        try:
            opening, whole = render([asked]), render([asked, reply, result])
        except InputError as error:
            return f"Tools cannot be used: {error}"
        if not self._template_spells_calls and HOW_TO_CALL not in opening:
            # The template shows the tools, and says in its own words how to call them.
            if parser == "auto" and "<tool_call>" in opening:
                self._parse = calls.hermes
            return _UNKNOWN_SYNTAX if self._parse is calls.no_calls else None
        spelled = self._spelled_call(opening, whole)
        readers = [name for name, parse in calls.BUILT_IN.items() if _reads_probe(parse, spelled)]
        if parser == "auto" and readers:
            self._parse = calls.BUILT_IN[readers[0]]
        elif parser == "auto" or not _reads_probe(self._parse, spelled):
            who = "No built-in parser can" if parser == "auto" else f"tool_call_parser {parser} cannot"
            fix = readers[0] if readers else "a function of your own that reads this, as file.py:function"
            return (
                f"{who} read a tool call as the chat template spells it, so every call would fail: {spelled!r}. "
                f"Set --tool-call-parser to {fix}."
            )
        return None

    def _spelled_call(self, opening: str, whole: str) -> str:
        """What the model would have to write after `opening`."""
        # Some templates move the system message to the last turn, so only what follows the question is compared.
        opening, whole = (text.partition("Hello.")[2] for text in (opening, whole))
        reply = whole.removeprefix(shared_start(opening, whole)).partition("probe_result")[0]
        before, argument, after = reply.partition("probe_word")
        after = self.end_of_turn.split(after)[0]
        if text := self._data.render.end_of_turn.text:
            after = after.partition(text)[0]
        return before + argument + after


def _reads_probe(parse: calls.Parser, text: str) -> bool:
    try:
        found = parse(text)[1]
    except Exception:  # The user's parser can raise anything, and then it does not read the call.
        return False
    return [{key: call[key] for key in _PROBE_CALL} for call in found] == [_PROBE_CALL]
