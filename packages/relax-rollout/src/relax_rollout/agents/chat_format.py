"""A model's chat format for agents: render and tokenize messages, and parse replies."""

import re
from collections.abc import Collection, Sequence

from relax_core import EpisodeError, InputError, Media, Message, on_device
from relax_rollout.agents.content import MediaItem, files_of
from relax_rollout.agents.parser_choice import choose_parsers
from relax_rollout.agents.tool_parsers import Parsed
from relax_rollout.chat.template import Tokenizer, Tools
from relax_rollout.chat.turns import call_end_tokens
from relax_rollout.data.loading import Data
from relax_rollout.media import MediaEncoder

_THINKING_TAG = re.compile(r"\s*(</?think>)\s*")


class ChatFormat:
    """`parser` names the syntax of calls, or is None where replies hold none.

    `tool_error` says why tools cannot be used with this template, if they cannot.
    """

    def __init__(self, data: Data, tokenizer: Tokenizer, stop_token_ids: Collection[int], parser: str | None) -> None:
        self._data, self.tokenizer = data, tokenizer
        # A stop token that stays in the reply's text, such as Qwen's </tool_call>, does not end the message.
        silent = [token for token in stop_token_ids if not tokenizer.decode([token], skip_special_tokens=True)]
        self._call_ends = call_end_tokens(data.render.template)
        ending = {*silent, *data.render.end_of_turn.token_ids, *self._call_ends}
        self.end_tokens = {token: str(tokenizer.decode([token])) for token in ending}
        self._ends_in_text = [*self.end_tokens.values(), *filter(None, [data.render.end_of_turn.text])]
        ends = sorted(filter(None, self.end_tokens.values()), key=len, reverse=True)
        self.end_of_turn = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._renders_calls = data.render.renders_tool_calls
        self._parse, self._parse_text, self.tool_error = choose_parsers(data.render, self.end_of_turn, parser)

    @property
    def reads_images(self) -> bool:
        return self._data.media is not None and "image" in self._data.media.kinds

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

    def same_end(self, sampled: int, rendered: int) -> bool:
        """Whether one end token can stand for another. One that ends a call also says whose turn is next."""
        return sampled == rendered or (rendered in self.end_tokens and self._call_ends.isdisjoint([sampled, rendered]))

    def read(self, text: str, prompt: str, tools: Tools) -> Parsed:
        """Split the reply to a rendered prompt into content, thinking and calls. A bad call raises ValueError."""
        parsed = self._parse(text, prompt, tools)
        if parsed.calls and self._renders_calls:
            return parsed
        return self.read_text(text, prompt)._replace(calls=parsed.calls)

    def read_text(self, text: str, prompt: str) -> Parsed:
        """As `read`, but any calls stay in the content."""
        try:
            return self._parse_text(text, prompt)
        except ValueError:  # A tokenizer's response template may require a field.
            return Parsed(text)

    def same_reply(self, one: str, other: str, prompt: str, tools: Tools) -> bool:
        """Whether two replies differ at most in formatting, such as that of their calls or trimmed spaces."""
        return one == other or self._normalized(one, prompt, tools) == self._normalized(other, prompt, tools)

    def _media_encoder(self) -> MediaEncoder:
        if self._data.media is None:
            raise EpisodeError("media: a message holds an image, and this model reads only text")
        return self._data.media

    def _normalized(self, text: str, prompt: str = "", tools: Tools = ()) -> Parsed:
        try:
            content, thinking, calls = self.read(text, prompt, tools)
        except ValueError:
            content, thinking, calls = self.read_text(text, prompt)
        return Parsed(_THINKING_TAG.sub(r"\1", content).strip(), thinking, list(calls))

    def _without_repeated_calls(self, message: Message) -> Message:
        """Where the template has no syntax for calls, the model's own stay in its text as it wrote them."""
        content = message["content"]
        if self._renders_calls or not message.get("tool_calls") or not isinstance(content, str):
            return message
        if not self._normalized(content).calls:
            return message
        return {key: value for key, value in message.items() if key != "tool_calls"}
