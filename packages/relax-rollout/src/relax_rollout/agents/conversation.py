"""Turn an agent's messages into the model's next input, reusing sampled token ids instead of retokenizing."""

import json
import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from relax_core import Episode, LimitReachedError, Media, Message, Status, seed_of
from relax_rollout import limits
from relax_rollout.agents.chat_format import ChatFormat
from relax_rollout.agents.content import MediaItem, files_of, prompt_messages, text_of
from relax_rollout.agents.tool_parsers import Call
from relax_rollout.chat.fallbacks import calls_of, function_of
from relax_rollout.chat.template import Tools


class Reply(NamedTuple):
    message: Message
    text: str
    """As the model wrote it, with its thinking and calls."""
    parse_error: str | None
    status: Status
    input_length: int
    length: int


class _Turn(NamedTuple):
    rendered: str
    tools: Tools
    files: list[MediaItem]
    text: str
    """The reply, less its end token."""
    before_stop: str
    """`text` up to a stop string that the agent asked for."""
    tokens: list[int]
    """The input and the reply, as the engine had them."""
    media: tuple[Media, ...]


class Conversation:
    """The agent gives its whole history each time, and may have changed any of it.

    The template renders that history. Where the text is an earlier input and its reply, the ids of that turn are
    used, and only the rest is tokenized. A history that the agent or the template has rewritten matches no turn, or
    only an earlier one, and so starts a branch.
    """

    def __init__(self, chat: ChatFormat, episode: Episode) -> None:
        self.prompt_messages = prompt_messages(episode.prompt)
        self._chat, self._episode = chat, episode
        self._turns: list[_Turn] = []
        self._replies: dict[tuple[int | None, str], Reply] = {}
        """The model's replies by their index in the history and `_identity`. Under the index None is the latest."""
        self._call_count = 0

    async def reply(
        self, messages: Sequence[Message], tools: Tools, *, max_new_tokens: int = 0, stop: Sequence[str] = ()
    ) -> Reply:
        messages = [self._with_thinking(*each) for each in enumerate(messages)]
        episode, rendered, files = self._episode, self._chat.render(messages, tools), files_of(messages)
        if len(rendered) > limits.MAX_PROMPT_CHARACTERS:  # Tokenizing it would stall every other episode.
            episode.truncated = True
            raise LimitReachedError(
                f"The conversation is longer than the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters."
            )
        tokens, media = await self._input(rendered, files)
        generation, branch = await episode.generate(tokens, media, max_new_tokens=max_new_tokens, stop=stop)
        text = self._chat.without_end(generation.text)
        before_stop = text[: min((text.index(string) for string in stop if string in text), default=None)]
        whole = tokens + generation.tokens
        written = text if whole[-1] in self._chat.end_tokens else generation.text
        self._turns.append(_Turn(rendered, tools, files, written, before_stop, whole, media))
        branch.turns = [*self._transcript(messages), {"role": "assistant", "content": text}]
        try:
            parsed, parse_error = self._chat.read(before_stop, rendered, tools) if tools else None, None
        except ValueError as error:
            parsed, parse_error = None, str(error)
        content, thinking, calls = parsed or self._chat.read_text(before_stop, rendered)
        episode.counts.update(tool_calls=len(calls) + bool(parse_error), tool_errors=int(bool(parse_error)))
        optional = {"reasoning_content": thinking, "tool_calls": list(map(self._call_entry, calls))}
        message = {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}
        reply = Reply(message, text, parse_error, generation.status, len(tokens), len(generation.tokens))
        self._replies |= {(index, _identity(message)): reply for index in (len(messages), None)}
        return reply

    def _with_thinking(self, index: int, message: Message) -> Message:
        """Put back the thinking of the model's own reply. OpenAI's API has no such field, so most clients drop it."""
        reply = self._replies.get((index, _identity(message)))
        thinking = reply.message.get("reasoning_content") if reply else None
        return {"reasoning_content": thinking, **message} if thinking else message

    async def _input(self, rendered: str, files: list[MediaItem]) -> tuple[list[int], tuple[Media, ...]]:
        for turn in sorted(self._turns, key=lambda turn: len(turn.rendered))[::-1]:
            if files[: len(turn.files)] == turn.files and (rest := self._after(turn, rendered)):
                tokens, media = await self._chat.encode(rest, files[len(turn.files) :])
                # The end token is encoded with what follows it, which some tokenizers split differently at the
                # start of a text. The sampled one then takes its place.
                ended = turn.tokens[-1] in self._chat.end_tokens
                if not ended or self._chat.same_end(turn.tokens[-1], tokens[0]):
                    shifted = (item.shifted(len(turn.tokens) - ended) for item in media)
                    return turn.tokens + tokens[ended:], (*turn.media, *shifted)
        prompt = self._episode.prompt
        if rendered == prompt.text and files == files_of(self.prompt_messages):
            return list(prompt.tokens), prompt.media
        return await self._chat.encode(rendered, files)

    def _after(self, turn: _Turn, rendered: str) -> str | None:
        """The rest of `rendered` from the turn's end token on, or None if it does not start with that turn."""
        if not rendered.startswith(turn.rendered):
            return None
        rest = rendered[len(turn.rendered) :]
        verbatim = rest.startswith(turn.text)
        end = self._chat.end_of_turn.search(rest, len(turn.text) if verbatim else 0)
        sampled = {turn.text, turn.before_stop}
        if end and any(
            self._chat.same_reply(rest[: end.start()], text, turn.rendered, turn.tools) for text in sampled
        ):
            return rest[end.start() :]
        # A reply with no end token can be continued directly, by the agent's text or by a template with no end token.
        return rest[len(turn.text) :] if verbatim and turn.tokens[-1] not in self._chat.end_tokens else None

    def _call_entry(self, call: Call) -> dict[str, Any]:
        # Some templates print ids, so they must repeat from run to run. Mistral's need nine characters.
        name = call.get("id") or f"{seed_of(f'{self._episode.seed}/{self._call_count}'):09x}"[-9:]
        self._call_count += 1
        return {"id": name, "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}

    def _transcript(self, messages: Sequence[Message]) -> list[Message]:
        """The messages after the prompt's, as text for rewards and the report."""
        shared = sum(takewhile(bool, map(operator.eq, messages, self.prompt_messages)))
        shown: list[Message] = []
        for index, message in enumerate(messages[shared:], start=shared):
            reply = self._replies.get((index, _identity(message))) or self._replies.get((None, _identity(message)))
            shown.append({"role": message["role"], "content": reply.text if reply else text_of(message["content"])})
        return shown


def _identity(message: Message) -> str:
    """What a client keeps of a reply that it sends back, even if it reformats the calls and gives them new ids."""
    if message["role"] != "assistant":
        return ""
    calls = [function_of(call) for call in calls_of(message)]
    return json.dumps([text_of(message["content"]).strip(), calls], sort_keys=True, default=str)
