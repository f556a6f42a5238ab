"""Renders prompts through the chat template and tokenises them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from relax_rollout.data.columns import Example
from relax_rollout.data.config import DataConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Enough text to keep the tokenizer's threads busy, and little enough that its working memory stays small.
_BATCH_CHARACTERS = 250_000


class Encoded(NamedTuple):
    example: Example
    text: str
    tokens: list[int]


class PromptEncoder:
    """Special tokens come from the template alone, or for plain text from the tokenizer's opening ones."""

    def __init__(self, config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._bos = tokenizer.bos_token_id
        arguments = config.apply_chat_template_kwargs
        self._continues = bool(arguments.get("continue_final_message"))
        self._template_arguments = {"add_generation_prompt": not self._continues, **arguments}
        self._has_template = bool(arguments.get("chat_template") or tokenizer.chat_template)
        self._opening = self._opening_tokens()

    def encode(self, examples: Iterable[Example]) -> Iterator[Encoded]:
        batch: list[tuple[Example, str]] = []
        characters = 0
        for example in examples:
            text = self._render(example)
            try:
                text.encode()
            except UnicodeEncodeError as error:
                half = ascii(text[error.start])
                raise example.place.error(f"the prompt holds {half}, which is half of a character.") from None
            batch.append((example, text))
            characters += len(text)
            if characters >= _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        if batch:
            yield from self._encode_batch(batch)

    def _tokenise(self, texts: list[str], *, special: bool = False) -> list[list[int]]:
        encoding = self._tokenizer(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)
        return list(encoding["input_ids"])

    def _opening_tokens(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after, an EOS, would end the prompt's document."""
        [bare], [wrapped] = self._tokenise(["a"]), self._tokenise(["a"], special=True)
        return wrapped[: wrapped.index(bare[0])] if bare and bare[0] in wrapped else []

    def _is_plain(self, example: Example) -> bool:
        return isinstance(example.prompt, str) and not self._config.apply_chat_template

    def _render(self, example: Example) -> str:
        prompt, place, system_prompt = example.prompt, example.place, self._config.system_prompt
        if self._is_plain(example):
            if system_prompt:
                raise place.error(
                    "system_prompt needs a chat template, but this prompt is plain text. Set apply_chat_template."
                )
            return str(prompt)
        if not self._has_template:
            raise place.error(
                "this prompt needs a chat template, but the model's tokenizer has none. Use an instruct model, "
                "or text prompts without apply_chat_template and system_prompt."
            )
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if messages[-1]["role"] == "assistant" and not self._continues:
            raise place.error(
                "the prompt ends with an assistant message, so the model would see the answer. Remove it, or set "
                "continue_final_message in apply_chat_template_kwargs to have the model go on from it."
            )
        if system_prompt and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": system_prompt}, *messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._template_arguments))
        except Exception as error:  # A template is a program, and can raise anything.
            raise place.error(f"the model's chat template refused this prompt: {error}") from error

    def _encode_batch(self, batch: list[tuple[Example, str]]) -> Iterator[Encoded]:
        for (example, text), tokens in zip(batch, self._tokenise([text for _, text in batch]), strict=True):
            if not tokens:
                raise example.place.error("the prompt has no tokens under this model's tokenizer.")
            if self._is_plain(example):
                tokens = self._opening + tokens
            while tokens[:2] == [self._bos, self._bos]:
                del tokens[0]
            yield Encoded(example, text, tokens)
