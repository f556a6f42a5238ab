"""How this model's conversations are spelled, as text and as tokens."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relax_core.device import on_device
from relax_core.episode import EpisodeError
from relax_core.errors import InputError
from relax_core.sample import Media, Message
from relax_rollout.agents import calls
from relax_rollout.agents.calls import Call
from relax_rollout.agents.content import File, files_of
from relax_rollout.data import Data
from relax_rollout.media import MediaEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = Sequence[Mapping[str, Any]]

_PROBE_CALL = {"name": "probe_tool", "arguments": {"word": "probe_word"}}
_PROBE_SCHEMA = {
    "name": "probe_tool",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
}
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
        self.end_tokens = {token: str(tokenizer.decode([token])) for token in silent}
        ends = sorted(filter(None, self.end_tokens.values()), key=len, reverse=True)
        self.end_of_turn = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._parse = calls.load_parser(parser) if parser and parser != "auto" else calls.no_calls
        self._template_spells_calls = False
        self.tool_problem = self._probe_tools() if parser else None

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        if files_of(messages):
            self._media_encoder()  # Its error says more than a text model's template would.
        try:
            return self._data.render(messages, tools, add_generation_prompt=True)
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

    def _probe_tools(self) -> str | None:
        tools, asked = [{"type": "function", "function": _PROBE_SCHEMA}], [{"role": "user", "content": "Hello."}]
        call = {"id": "probe0000", "type": "function", "function": _PROBE_CALL}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe_tool", "content": "probe_result"}
        try:
            opening, whole = self.render(asked, tools), self.render([*asked, reply, result], tools)
        except EpisodeError as error:
            return f"Tools cannot be used: {error.__cause__}"
        if "probe_result" not in whole:
            return "The chat template drops the results of tools. Give one that shows them, with --chat-template FILE."
        shared = next(
            (at for at, pair in enumerate(zip(opening, whole, strict=False)) if len(set(pair)) > 1), len(opening)
        )
        spelled = self.end_of_turn.split(whole[shared:])[0]
        self._template_spells_calls = "probe_word" in whole
        if self._parse is calls.no_calls:
            self._parse = self._parser_for(spelled, opening)
        if self._parse is calls.no_calls:
            return (
                "Cannot tell from the chat template how the model spells a tool call. Set --tool-call-parser to "
                "hermes, llama3 or your own function."
            )
        return None

    def _parser_for(self, spelled_call: str, opening: str) -> calls.Parser:
        if not self._template_spells_calls:
            return calls.hermes if "<tool_call>" in opening else calls.no_calls
        for parser in calls.BUILT_IN.values():
            try:
                if list(parser(spelled_call)[1]) == [_PROBE_CALL]:
                    return parser
            except ValueError:
                continue
        return calls.no_calls
