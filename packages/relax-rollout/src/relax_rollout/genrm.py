"""The GenRM role: a frozen chat model that answers the questions of a reward."""

import itertools
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from relax_rollout.chat.thinking import THINKING_END, opens_thinking
from relax_rollout.data.rendering import ChatRenderer

if TYPE_CHECKING:
    from relax_rollout.task_config import TaskConfig

Render = Callable[[Sequence[Message]], str]
"""Renders messages as a prompt for the judge's reply."""


class GenRM:
    """`tokenizer` is the judge's Hugging Face tokenizer. Calls that overlap share the engine's batches."""

    def __init__(self, engine: Engine, tokenizer: Any, sampling: SamplingParams, render: Render) -> None:
        self._engine, self._tokenizer, self._sampling, self._render = engine, tokenizer, sampling, render
        self._numbers = itertools.count()
        # Some models' turn markers are added tokens that are not marked as special.
        template = str(tokenizer.chat_template)
        controls = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in template)
        ]
        self._control_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, controls)) or '(?!)'})).", re.DOTALL)
        self._cut = uuid.uuid4().hex

    async def judge(self, messages: Sequence[Message]) -> str:
        """The reply, whose seed depends on the messages alone. A prompt that does not fit is an InputError."""
        tokens = self._encode(messages)
        request = Request(
            id=f"genrm/{next(self._numbers)}", tokens=tokens, sampling=self._sampling, seed=seed_of(str(tokens))
        )
        try:
            reply = await self._engine.generate(request)
        except InputError as error:
            raise InputError(f"the judge cannot read a prompt of {len(tokens)} tokens. {error}") from error
        if reply.status in (Status.FAILED, Status.ABORTED):
            raise RunError(f"the judge's engine ended the request as {reply.status}")
        cut_short = reply.status is Status.TRUNCATED and not THINKING_END.search(reply.text)
        if cut_short and opens_thinking(self._tokenizer.decode(tokens[-16:])):
            return f"<think>{reply.text}"  # Otherwise a thought that begins with "Yes," would pass for the verdict.
        return reply.text

    async def close(self) -> None:
        await self._engine.close()

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        """Only the template gives control tokens, so a response cannot end its turn and write the verdict."""
        # The text is cut after the first character of each control token in a message, so no piece holds it whole.
        marked = [
            {**message, "content": self._control_start.sub(rf"\g<0>{self._cut}", message["content"])}
            for message in messages
        ]
        pieces = self._render(marked).split(self._cut)
        encoded = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in encoded for token in piece]


def _build(context: RoleContext) -> GenRM:
    config, tokenizer = cast("TaskConfig", context.config), context.models.spec("genrm").tokenizer
    render = ChatRenderer(tokenizer, date=config.chat_template_date)
    end = render.end_of_turn
    sampling = replace(
        config.judge_sampling, stop_token_ids=tuple(end.token_ids), stop=(end.text,) if end.text else ()
    )
    return GenRM(context.models.frozen_engine("genrm"), tokenizer, sampling, render)


GENRM = Role(name="genrm", build=_build, model_setting="genrm_model_path")


def check_judge(tokenizer: Any, roles: Sequence[str], render: Render) -> None:
    """Raise InputError unless the tokenizer has a chat template that shows every message of these roles."""
    if not tokenizer.chat_template:
        raise InputError(f"genrm_model_path: {tokenizer.name_or_path} has no chat template. Use an instruct model.")
    messages = [{"role": role, "content": f"Message number {number}."} for number, role in enumerate(roles)]
    text = render(messages)
    if lost := [message["role"] for message in messages if message["content"] not in text]:
        raise InputError(f"The judge's chat template drops a {lost[0]} message. Change genrm_template.")
