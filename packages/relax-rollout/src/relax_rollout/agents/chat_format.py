"""A model's chat format for agents: render and tokenize messages, and parse tool calls out of replies."""

import re
from collections.abc import Collection, Sequence
from functools import partial

from relax_core import EpisodeError, InputError, Media, Message, on_device
from relax_rollout.agents import tool_parsers
from relax_rollout.agents.content import MediaItem, files_of
from relax_rollout.agents.tool_parsers import Call
from relax_rollout.chat.fallbacks import HOW_TO_CALL
from relax_rollout.chat.template import Tokenizer, Tools
from relax_rollout.chat.turns import common_prefix
from relax_rollout.data.loading import Data
from relax_rollout.media import MediaEncoder

_PROBE_CALL = {"name": "probe_tool", "arguments": {"word": "probe_word"}}
_PROBE_SCHEMA = {
    "name": "probe_tool",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
}
_PROBE_TOOL = {"type": "function", "function": _PROBE_SCHEMA}
_UNKNOWN_SYNTAX = (
    "Cannot tell from the chat template how the model writes a tool call. Set --tool-call-parser to hermes, llama3 "
    "or your own function."
)
_THINKING_TAG = re.compile(r"\s*(</?think>)\s*")


class ChatFormat:
    """`parser` names the syntax of calls, or is None where replies hold none.

    `tool_error` says why tools cannot be used with this template, if they cannot.
    """

    def __init__(self, data: Data, tokenizer: Tokenizer, stop_token_ids: Collection[int], parser: str | None) -> None:
        self._data, self.tokenizer = data, tokenizer
        # A stop token that stays in the reply's text, such as Qwen's </tool_call>, does not end the message.
        silent = [token for token in stop_token_ids if not tokenizer.decode([token], skip_special_tokens=True)]
        ending = {*silent, *data.render.end_of_turn.token_ids}
        self.end_tokens = {token: str(tokenizer.decode([token])) for token in ending}
        self._ends_in_text = [*self.end_tokens.values(), *filter(None, [data.render.end_of_turn.text])]
        ends = sorted(filter(None, self.end_tokens.values()), key=len, reverse=True)
        self.end_of_turn = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._parse = tool_parsers.load_parser(parser) if parser and parser != "auto" else tool_parsers.no_calls
        self._renders_calls = data.render.renders_tool_calls
        self.tool_error = self._probe_tools(parser) if parser else None

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        if files_of(messages):
            self._media_encoder()  # Raise its error, which is clearer than that of a text model's template.
        try:
            return self._data.render(
                list(map(self._without_repeated_calls, messages)), tools, add_generation_prompt=True
            )
        except InputError as error:
            raise EpisodeError(f"template: {error}") from error

    async def encode(self, text: str, files: Sequence[MediaItem]) -> tuple[list[int], tuple[Media, ...]]:
        if not files:
            return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]), ()
        try:
            tokens, media = await on_device(self._media_encoder().encode, text, files)
        except InputError as error:
            raise EpisodeError(f"media: {error}") from error
        return list(tokens), tuple(media)

    def without_end(self, text: str) -> str:
        """Strip an end of turn that is not a special token, and so was decoded into the reply's text."""
        return next((text.removesuffix(end) for end in self._ends_in_text if end and text.endswith(end)), text)

    def read(self, text: str) -> tuple[str, Sequence[Call]]:
        """Split a reply into content and tool calls. Raises ValueError for a malformed call."""
        content, found = self._parse(text)
        return content if found and self._renders_calls else text, found

    def same_reply(self, one: str, other: str) -> bool:
        """Whether two replies differ at most in the formatting of their calls, and in spaces that templates trim."""
        return self._normalized(one) == self._normalized(other)

    def _media_encoder(self) -> MediaEncoder:
        if self._data.media is None:
            raise EpisodeError("media: a message holds an image, and this model reads only text")
        return self._data.media

    def _normalized(self, text: str) -> tuple[str, Sequence[Call]]:
        try:
            content, found = self.read(text)
        except ValueError:
            content, found = text, []
        return _THINKING_TAG.sub(r"\1", content).strip(), found

    def _without_repeated_calls(self, message: Message) -> Message:
        """Where the template has no syntax for calls, the model's own stay in its text as it wrote them."""
        content = message["content"]
        if self._renders_calls or not message.get("tool_calls") or not isinstance(content, str):
            return message
        if not self._normalized(content)[1]:
            return message
        return {key: value for key, value in message.items() if key != "tool_calls"}

    def _probe_tools(self, parser: str) -> str | None:
        """Have the template render a tool call, and check that the parser reads it back. Returns the error, if any."""
        render = partial(self._data.render.for_probes(), tools=[_PROBE_TOOL], add_generation_prompt=True)
        asked = {"role": "user", "content": "Hello."}
        call = {"id": "probe0000", "type": "function", "function": _PROBE_CALL}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe_tool", "content": "probe_result"}
        try:
            prompt, whole = render([asked]), render([asked, reply, result])
        except InputError as error:
            return f"Tools cannot be used: {error}"
        if not self._renders_calls and HOW_TO_CALL not in prompt:
            # The template shows the tools, and says in its own words how to call them.
            if parser == "auto" and "<tool_call>" in prompt:
                self._parse = tool_parsers.hermes
            return _UNKNOWN_SYNTAX if self._parse is tool_parsers.no_calls else None
        written = self._written_call(prompt, whole)
        readers = [name for name, parse in tool_parsers.BUILT_IN.items() if _reads_probe(parse, written)]
        if parser == "auto" and readers:
            self._parse = tool_parsers.BUILT_IN[readers[0]]
        elif parser == "auto" or not _reads_probe(self._parse, written):
            who = "No built-in parser can" if parser == "auto" else f"tool_call_parser {parser} cannot"
            fix = readers[0] if readers else "a function of your own that reads this, as file.py:function"
            return (
                f"{who} read a tool call as the chat template writes it, so every call would fail: {written!r}. "
                f"Set --tool-call-parser to {fix}."
            )
        return None

    def _written_call(self, prompt: str, whole: str) -> str:
        """What the model would have to write after `prompt`."""
        # Some templates move the system message to the last turn, so only what follows the question is compared.
        prompt, whole = (text.partition("Hello.")[2] for text in (prompt, whole))
        reply = whole.removeprefix(common_prefix(prompt, whole)).partition("probe_result")[0]
        before, argument, after = reply.partition("probe_word")
        after = self.end_of_turn.split(after)[0]
        if text := self._data.render.end_of_turn.text:
            after = after.partition(text)[0]
        return before + argument + after


def _reads_probe(parse: tool_parsers.Parser, text: str) -> bool:
    try:
        found = parse(text)[1]
    except Exception:  # The user's parser can raise anything, and then it does not read the call.
        return False
    return [{key: call[key] for key in _PROBE_CALL} for call in found] == [_PROBE_CALL]
