"""The GenRM role: a frozen chat model that answers the questions of a reward."""

import itertools
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from relax_core import (
    Engine,
    InputError,
    Message,
    Request,
    Role,
    RoleContext,
    RunError,
    SamplingParams,
    Status,
    seed_of,
)
from relax_rollout.data.config import DataConfig
from relax_rollout.data.rendering import ChatRenderer

if TYPE_CHECKING:
    from relax_rollout.task_config import TaskConfig

Render = Callable[[Sequence[Message]], str]
"""Messages as a prompt for a reply. By default the tokenizer's chat template is applied as it is."""


class GenRM:
    """`tokenizer` is the judge's Hugging Face tokenizer. Calls that overlap share the engine's batches."""

    def __init__(self, engine: Engine, tokenizer: Any, sampling: SamplingParams, render: Render | None = None) -> None:
        self._engine = engine
        self._encoder = _ChatEncoder(tokenizer, render or partial(_render, tokenizer))
        self._sampling = sampling
        self._numbers = itertools.count()

    async def judge(self, messages: Sequence[Message]) -> str:
        """The reply, whose seed depends on the messages alone. A prompt that does not fit is an InputError."""
        tokens = self._encoder.encode(messages)
        request = Request(
            id=f"genrm/{next(self._numbers)}",
            tokens=tokens,
            sampling=self._sampling,
            seed=seed_of(str(tokens)),
        )
        try:
            reply = await self._engine.generate(request)
        except InputError as error:
            raise InputError(f"the judge cannot read a prompt of {len(tokens)} tokens. {error}") from error
        if reply.status in (Status.FAILED, Status.ABORTED):
            raise RunError(f"the judge's engine ended the request as {reply.status}")
        if reply.status is Status.TRUNCATED and "</think>" not in reply.text and self._encoder.opens_thinking(tokens):
            return f"<think>{reply.text}"  # Otherwise a thought that begins with "Yes," would pass for the verdict.
        return reply.text

    async def close(self) -> None:
        await self._engine.close()


def judge_renderer(tokenizer: Any, config: DataConfig) -> ChatRenderer:
    return ChatRenderer(tokenizer, date=config.chat_template_date)


def _build(context: RoleContext) -> GenRM:
    config, tokenizer = cast("TaskConfig", context.config), context.models.spec("genrm").tokenizer
    render = judge_renderer(tokenizer, config)
    end = render.end_of_turn
    sampling = replace(
        config.judge_sampling, stop_token_ids=tuple(end.token_ids), stop=(end.text,) if end.text else ()
    )
    return GenRM(context.models.frozen_engine("genrm"), tokenizer, sampling, render)


GENRM = Role(name="genrm", build=_build, model_setting="genrm_model_path")


def check_judge(tokenizer: Any, roles: Sequence[str] = ("user",), render: Render | None = None) -> None:
    """Raise InputError unless the tokenizer has a chat template that shows every message of these roles."""
    if not tokenizer.chat_template:
        raise InputError(f"genrm_model_path: {tokenizer.name_or_path} has no chat template. Use an instruct model.")
    messages = [{"role": role, "content": f"Message number {number}."} for number, role in enumerate(roles)]
    text = render(messages) if render else _render(tokenizer, messages)
    if lost := [message["role"] for message in messages if message["content"] not in text]:
        raise InputError(f"The judge's chat template drops a {lost[0]} message. Change genrm_template.")


class _ChatEncoder:
    """Control tokens come from the chat template alone, so a response cannot end its turn and write the verdict."""

    def __init__(self, tokenizer: Any, render: Render) -> None:
        self._tokenizer, self._render = tokenizer, render
        # Some models' turn markers are added tokens that are not marked as special.
        template = str(tokenizer.chat_template)
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in template)
        ]
        self._control_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, controls)) or '(?!)'})).", re.DOTALL)
        self._cut = uuid.uuid4().hex

    def encode(self, messages: Sequence[Message]) -> list[int]:
        # The text is cut after the first character of each one that a message spells, so no piece holds it whole.
        marked = [
            {**message, "content": self._control_start.sub(rf"\g<0>{self._cut}", message["content"])}
            for message in messages
        ]
        pieces = self._render(marked).split(self._cut)
        encoded = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in encoded for token in piece]

    def opens_thinking(self, tokens: Sequence[int]) -> bool:
        return bool(self._tokenizer.decode(tokens[-16:]).rstrip().endswith("<think>"))


def _render(tokenizer: Any, messages: Sequence[Message]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(f"The judge's chat template refuses the messages of genrm_template: {error}") from error
