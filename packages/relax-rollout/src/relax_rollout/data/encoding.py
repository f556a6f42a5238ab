"""Render prompts through the chat template and tokenize them."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relax_core import InputError, Integers, Media, MediaKind, Message, Prompt, Response
from relax_rollout import limits
from relax_rollout.chat.template import Tokenizer
from relax_rollout.chat.turns import EndOfTurn, TemplatedText
from relax_rollout.data.columns import Example
from relax_rollout.data.config import DataConfig
from relax_rollout.data.content_parts import as_parts
from relax_rollout.data.messages import tool_name
from relax_rollout.data.rendering import ChatRenderer
from relax_rollout.data.row import Place
from relax_rollout.media import MediaEncoder
from relax_rollout.media.files import MediaFile

# Enough text to keep the tokenizer's threads busy, and little enough that its working memory stays small.
_BATCH_CHARACTERS = 250_000
_DECODING_THREADS = min(8, os.cpu_count() or 1)


class AttachedMedia(NamedTuple):
    """A row's media files. They are decoded again for each draw, since a dataset's pixels may not fit in memory."""

    encoder: MediaEncoder
    place: Place
    items: list[tuple[MediaKind, MediaFile]]
    digests: list[str]

    def decode(self, prompt: Prompt) -> tuple[Media, ...]:
        with self.place.in_errors():
            tokens, media = self.encoder.encode(prompt.text, self.items)
        if [item.digest for item in media] != self.digests:
            raise self.place.error("a media file of this row has changed since the run began.")
        return tuple(item.shifted(len(prompt.tokens) - len(tokens)) for item in media)


class EncodedResponse(NamedTuple):
    """A compact `Response`. `lengths` counts the tokens of each of `texts`, and `positions` places the media."""

    tokens: NDArray[np.uint32]
    lengths: tuple[int, ...]
    texts: tuple[str, ...]
    positions: tuple[Integers, ...]
    rejected: bool

    def decode(self, media: Sequence[Media]) -> Response:
        """`media` are the prompt's, of which this sequence has the first ones."""
        return Response(
            tokens=self.tokens.astype(np.int64),
            loss_mask=np.repeat(np.arange(len(self.lengths)) % 2 == 1, self.lengths),
            media=tuple(replace(item, positions=own) for item, own in zip(media, self.positions, strict=False)),
            texts=self.texts,
            rejected=self.rejected,
        )

    def identity(self) -> bytes:
        return repr((self.lengths, self.rejected)).encode() + self.tokens.tobytes()


class EncodedPrompt(NamedTuple):
    example: Example
    text: str
    tokens: list[int]
    attached: AttachedMedia | None = None
    messages: tuple[Message, ...] = ()
    """Empty unless the template rendered them."""
    tools: tuple[Mapping[str, Any], ...] = ()
    pretemplated: bool = False
    responses: tuple[EncodedResponse, ...] = ()

    @property
    def length(self) -> int:
        """The most tokens in its prompt, or in any sequence with a response."""
        return max([len(self.tokens), *(len(response.tokens) for response in self.responses)])


def check_text(text: str, noun: str) -> None:
    if len(text) > limits.MAX_PROMPT_CHARACTERS:
        raise InputError(f"the {noun} is longer than the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {noun} holds {text[error.start]!a}, which is half of a character.") from None


@dataclass
class PromptEncoder:
    """Special tokens come from the template alone, or for plain text are the tokenizer's prefix, such as BOS.

    With `apply_chat_template` unset, text takes the template if the model's `eos_token_ids` end its turns, if it is
    the user's `own_template`, if an agent `takes_turns`, or if anything else of the prompt needs it.
    """

    config: DataConfig
    tokenizer: Tokenizer
    media: MediaEncoder | None
    tools: tuple[Mapping[str, Any], ...]
    eos_token_ids: Collection[int]
    own_template: bool
    takes_turns: bool

    def __post_init__(self) -> None:
        config, eos = self.config, self.eos_token_ids
        self.render = ChatRenderer(self.tokenizer, config.apply_chat_template_kwargs, config.chat_template_date)
        self._templated = TemplatedText(self.render.template)
        self._uses_template = self.takes_turns
        asked = self.own_template or self.takes_turns or config.system_prompt or config.apply_chat_template_kwargs
        # A model whose EOS tokens include the template's end of turn has been tuned on that template.
        self._wraps_text = bool(asked or (eos and frozenset() < self.render.end_of_turn.token_ids <= set(eos)))
        # The special tokens that the tokenizer puts before a text. Its EOS is left out, as the prompt goes on.
        [bare], [wrapped] = self._tokenize(["a"]), self._tokenize(["a"], special=True)
        self._prefix = wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []

    @property
    def end_of_turn(self) -> EndOfTurn:
        """The stop tokens or string for the prompts so far. Empty if none of them uses the chat template."""
        return self.render.end_of_turn if self._uses_template else EndOfTurn()

    def encode(self, examples: Iterable[Example]) -> Iterator[EncodedPrompt]:
        batch: list[EncodedPrompt] = []
        characters = 0
        for example in examples:
            with example.place.in_errors():
                batch.append(self._render(example))
            characters += len(batch[-1].text)
            if characters >= _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        if batch:
            yield from self._encode_batch(batch)

    def _tokenize(self, texts: list[str], *, special: bool = False) -> list[list[int]]:
        encoding = self.tokenizer(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)
        return list(encoding["input_ids"])

    def _takes_template(self, text: str, example: Example, has_tools: bool) -> bool:
        if self.config.apply_chat_template is not None:
            return self.config.apply_chat_template
        if kinds := [kind for kind, files in example.files.items() if files]:
            # A text with the model's own placeholders in place of markers needs no template.
            return any(f"<{kind}>" in text for kind in kinds)
        return self._wraps_text or has_tools

    def _check_plain_text(self, text: str, has_tools: bool, pretemplated: bool) -> None:
        config = self.config
        setting = "system_prompt" if config.system_prompt else "a tool" if has_tools else None
        if pretemplated and config.apply_chat_template is not False:
            if config.apply_chat_template_kwargs and self._templated.generation_prompt.strip() not in text:
                setting = setting or "apply_chat_template_kwargs"
            if setting:
                raise InputError(
                    f"{setting} cannot be applied, as this text has been through the chat template already. "
                    "Give the prompt without the template's markers, or as a list of messages."
                )
        elif setting:
            raise InputError(
                f"{setting} needs a chat template, but this prompt is plain text. Set apply_chat_template."
            )

    def _render(self, example: Example) -> EncodedPrompt:
        """Render the prompt's text. `_encode_batch` fills in its tokens."""
        # If a row repeats one of the run's tools, the run's schema wins, since that is the tool that gets called.
        tools = (*self.tools, *(own for own in example.tools if tool_name(own) not in map(tool_name, self.tools)))
        prompt = example.prompt
        pretemplated = isinstance(prompt, str) and self._templated.matches(prompt)
        if isinstance(prompt, str) and (pretemplated or not self._takes_template(prompt, example, bool(tools))):
            self._check_plain_text(prompt, bool(tools), pretemplated)
            text, messages = prompt, []
            if pretemplated and self.config.apply_chat_template:
                self.render.note("a text that has it already is not wrapped again")
        else:
            messages = self._messages(example)
            text = self.render(messages, tools)
        self._uses_template |= pretemplated or bool(messages)
        check_text(text, "prompt")
        return EncodedPrompt(example, text, [], None, tuple(messages), tools, pretemplated)

    def _messages(self, example: Example) -> list[dict[str, Any]]:
        messages, system_prompt = example.prompt, self.config.system_prompt
        if not self.render.has_template:
            raise InputError(
                "this prompt needs a chat template, but the model's tokenizer has none. Use an instruct model, "
                "or text prompts without apply_chat_template and system_prompt."
            )
        if isinstance(messages, str):
            if self._templated.starts_with_bos and messages.startswith(self._templated.bos):
                self.render.note("the BOS token that opens a text is left out")
                messages = messages.removeprefix(self._templated.bos)
            messages = [{"role": "user", "content": messages}]
        if messages[-1]["role"] == "assistant" and not self.render.continues:
            raise InputError(
                "the prompt ends with an assistant message, so the model would see the answer. Remove it, or set "
                "continue_final_message in apply_chat_template_kwargs to have the model go on from it."
            )
        if self.media:
            # An empty column name says that the data has none of that kind, so its marker is plain text.
            keys = self.config.multimodal_keys
            kinds = [kind for kind in self.media.kinds if example.files.get(kind) or keys.get(kind) != ""]
            messages = self._with_markers_as_parts(messages, example, kinds)
        if system_prompt and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": system_prompt}, *messages]
        return messages

    def _with_markers_as_parts(
        self, messages: list[dict[str, Any]], example: Example, kinds: Sequence[MediaKind]
    ) -> list[dict[str, Any]]:
        for kind in kinds:
            markers = sum(message["content"].count(f"<{kind}>") for message in messages)
            if markers != (files := len(example.files.get(kind, ()))):
                fix = "Each file needs one marker."
                if kind not in example.files:
                    fix = (
                        f"""Name their column with --multimodal-keys '{{"{kind}": "COLUMN"}}', or set it to "" if """
                        f"<{kind}> is plain text."
                    )
                raise InputError(
                    f"the prompt has {markers} <{kind}> marker(s), but the row has {files} {kind} file(s). {fix}"
                )
        return [
            {**message, "content": as_parts(message["content"], kinds)}
            if any(f"<{kind}>" in message["content"] for kind in kinds)
            else message
            for message in messages
        ]

    def _with_media(self, encoded: EncodedPrompt) -> EncodedPrompt:
        assert self.media is not None
        example, kinds = encoded.example, self.media.kinds_in(encoded.text)
        for kind in self.media.kinds:
            if (found := kinds.count(kind)) != (files := len(example.files.get(kind, ()))):
                if encoded.pretemplated:
                    fix = "It has the chat template already, so it needs the model's own placeholder for each."
                elif not encoded.messages:
                    fix = f"Set apply_chat_template, which turns each <{kind}> marker into one."
                elif found < files:
                    fix = "The chat template drops them. Give another with --chat-template FILE."
                else:
                    fix = f"Write <{kind}> for each file, and leave the model's own token out."
                raise example.place.error(
                    f"the row has {files} {kind} file(s), but its text has {found} of the model's placeholders "
                    f"for them. {fix}"
                )
        if not kinds:
            return encoded
        unused = {kind: iter(files) for kind, files in example.files.items()}
        items = [(kind, next(unused[kind])) for kind in kinds]
        with example.place.in_errors():
            tokens, media = self.media.encode(encoded.text, items)
        attached = AttachedMedia(self.media, example.place, items, [item.digest for item in media])
        return encoded._replace(tokens=tokens, attached=attached)

    def _takes_prefix(self, encoded: EncodedPrompt) -> bool:
        """Whether to prepend the prefix tokens. A text that is already templated gets the same as its messages."""
        if encoded.pretemplated and self.config.apply_chat_template is not False:
            return self._templated.starts_with_bos
        return not encoded.messages

    def _encode_batch(self, batch: list[EncodedPrompt]) -> Iterator[EncodedPrompt]:
        if self.media:
            with ThreadPoolExecutor(_DECODING_THREADS) as pool:
                batch = list(pool.map(self._with_media, batch))
        for encoded, of_text in zip(batch, self._tokenize([encoded.text for encoded in batch]), strict=True):
            if not (tokens := encoded.tokens or of_text):
                raise encoded.example.place.error("the prompt has no tokens under this model's tokenizer.")
            if self._takes_prefix(encoded):
                tokens = self._prefix + tokens
            while tokens[:2] == [self.tokenizer.bos_token_id] * 2:
                del tokens[0]
            yield encoded._replace(tokens=tokens)
