"""From a row's responses to token sequences in which only the assistant's tokens are trained."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from relax_core import InputError, Integers, MediaKind, Message
from relax_rollout.chat.fallbacks import Chat, calls_of, merge_adjacent
from relax_rollout.chat.replies import ReplyRenderer
from relax_rollout.data.encoding import EncodedPrompt, EncodedResponse, PromptEncoder, check_text
from relax_rollout.data.response_columns import is_trained
from relax_rollout.media.files import MediaFile

_Items = Sequence[tuple[MediaKind, MediaFile]]
_TRAINED = "is_trained_turn"
# A piece is tokenized after this much of the one before it, as some tokenizers treat the start of a text differently.
_CONTEXT_CHARACTERS = 64


class ResponseEncoder:
    """Each reply follows exactly the prompt that generation would give it.

    Replies share a sequence for as long as the template keeps the earlier ones as they were written. One that drops
    their thinking, say, makes several sequences, whose common prefix the trainer computes once.
    """

    def __init__(self, prompts: PromptEncoder) -> None:
        self._prompts, self._render, self._tokenizer = prompts, prompts.render, prompts.tokenizer
        self._eos = str(self._tokenizer.eos_token or "")
        self._reply = ReplyRenderer(self._render, self._eos)

    def __call__(self, encoded: EncodedPrompt) -> EncodedPrompt:
        """A side with nothing to train on gets no sequence."""
        assert encoded.example.replies is not None
        with encoded.example.place.in_errors():
            responses = [
                self._tokenized(texts, encoded, rejected=bool(number))
                for number, side in enumerate(encoded.example.replies.sides)
                for texts in self._sequences(encoded, side)
            ]
        return encoded._replace(responses=tuple(responses))

    def _sequences(self, encoded: EncodedPrompt, side: Sequence[Message]) -> list[list[str]]:
        """The untrained and trained pieces of each sequence in turn."""
        if not any(map(is_trained, side)):
            return []
        if not encoded.messages:
            return [[encoded.text, self._plain_reply(encoded, side)]]
        sequences: list[list[str]] = []
        written = ""
        for prompt, reply in self._turns(encoded, side):
            if sequences and prompt.startswith(written):
                sequences[-1] += [prompt[len(written) :], reply]
            else:
                sequences.append([encoded.text if prompt == encoded.text else prompt, reply])
            written = prompt + reply
        return sequences

    def _plain_reply(self, encoded: EncodedPrompt, side: Sequence[Message]) -> str:
        if len(side) > 1 or calls_of(side[0]):
            raise InputError("a response with tool calls or several messages needs a prompt that is messages too.")
        text = str(side[0]["content"])
        if encoded.pretemplated:
            return self._reply.ended(text)
        if not self._eos:
            raise InputError("the model's tokenizer has no EOS token to end the response with.")
        return text.removesuffix(self._eos) + self._eos

    def _turns(self, encoded: EncodedPrompt, side: Sequence[Message]) -> Iterator[tuple[str, str]]:
        assert encoded.example.replies is not None
        first = len(encoded.messages) - encoded.example.replies.trained_history
        marked = [
            {**message, _TRAINED: index >= first and is_trained(message)}
            for index, message in enumerate([*encoded.messages, *side])
        ]
        joined = map(self._reply.with_reasoning_fields, _with_replies_joined(marked))
        turns = self._render.as_turns(list(joined), encoded.tools)
        messages = [{key: value for key, value in turn.items() if key != _TRAINED} for turn in turns]
        trained = False
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            trained = turn.get(_TRAINED, trained)  # A call that got a turn of its own follows its message.
            # Generation never begins before a user has spoken, so a greeting is only read.
            if trained and any(message["role"] in ("user", "tool") for message in messages[:index]):
                if not isinstance(messages[index]["content"], str):
                    raise InputError("an assistant message has media, which the model cannot write.")
                prompt = self._render(messages[:index], encoded.tools, add_generation_prompt=True)
                yield prompt, self._reply(messages[:index], messages[index], encoded.tools, prompt)

    def _tokenized(self, texts: list[str], encoded: EncodedPrompt, *, rejected: bool) -> EncodedResponse:
        media, unused = self._prompts.media, encoded.attached.items if encoded.attached else []
        tokens: list[int] = []
        lengths: list[int] = []
        positions: list[Integers] = []
        for index, (before, text) in enumerate(pairwise(["", *texts])):
            count = len(media.kinds_in(text)) if media else 0
            if count and (index % 2 or count > len(unused)):
                raise InputError("a response has the model's own placeholder for media. Leave it out.")
            items, unused = unused[:count], unused[count:]
            if text is encoded.text:  # Its tokens may begin with a BOS that the text lacks.
                piece, found = encoded.tokens, self._encode(text, items)[1] if items else []
            else:
                check_text(text, "response")
                piece, found = self._encode_after(before[-_CONTEXT_CHARACTERS:], text, items)
            tokens += piece
            lengths.append(len(piece))
            positions += [len(tokens) + from_the_end for from_the_end in found]
        return EncodedResponse(np.array(tokens, np.uint32), tuple(lengths), tuple(texts), tuple(positions), rejected)

    def _encode_after(self, context: str, text: str, items: _Items) -> tuple[list[int], list[Integers]]:
        known, _ = self._encode(context, [])
        tokens, positions = self._encode(context + text, items)
        # Generation never gives a token that spans the boundary.
        return (tokens[len(known) :], positions) if tokens[: len(known)] == known else self._encode(text, items)

    def _encode(self, text: str, items: _Items) -> tuple[list[int], list[Integers]]:
        """The tokens, and each item's positions as negative offsets from their end."""
        if not items:
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]), []
        assert self._prompts.media is not None
        tokens, media = self._prompts.media.encode(text, items)
        return tokens, [item.positions - len(tokens) for item in media]


def _with_replies_joined(messages: Sequence[Message]) -> Iterator[Message]:
    """Assistant messages in a row, such as a text and then a call, are one turn, as generation stops at an end."""
    for (role, _), run in groupby(messages, key=lambda message: (message["role"], message[_TRAINED])):
        chat = Chat(list(run), [])
        yield from (merge_adjacent(chat) if role == "assistant" else chat).messages
