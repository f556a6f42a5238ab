"""From messages and tools to text, through the model's chat template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from relax_core.errors import InputError
from relax_core.sample import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatRenderer:
    """Content is text, or a list of parts as `as_parts` makes them. A marker in a text is only text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", arguments: Mapping[str, Any], multimodal: bool) -> None:
        self._tokenizer = tokenizer
        self._multimodal = multimodal
        self.continues = bool(arguments.get("continue_final_message"))
        self.has_template = bool(arguments.get("chat_template") or tokenizer.chat_template)
        self._arguments = {"add_generation_prompt": not self.continues, **arguments}

    def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        add_generation_prompt: bool | None = None,
        **template_kwargs: Any,
    ) -> str:
        """What is not given here follows `apply_chat_template_kwargs`. Raises `InputError`."""
        arguments = self._arguments | template_kwargs
        if add_generation_prompt is not None:
            arguments |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": False}
        if self._multimodal and self._reads_only_parts:
            messages = [_with_parts(message) for message in messages]
        text = self._apply(messages, arguments)
        if not tools:
            return text
        with_tools = self._apply(messages, arguments | {"tools": [*(arguments.get("tools") or ()), *tools]})
        if with_tools == text:
            raise InputError(
                "the model's chat template drops tools, so the model would never see them. "
                "Give one that shows them, with --chat-template FILE."
            )
        return with_tools

    def _apply(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        conversation = [dict(message) for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(conversation, tokenize=False, **arguments))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the model's chat template refused this prompt: {error}") from error

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Such a template takes a text for a list of unknown parts, and renders nothing for it."""
        probe = "Is this text shown?"
        try:
            return probe not in self._apply([{"role": "user", "content": probe}], self._arguments)
        except InputError:
            return True


def _with_parts(message: Message) -> Message:
    content = message.get("content") or ""
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
