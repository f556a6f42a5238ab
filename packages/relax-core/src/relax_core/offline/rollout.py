"""The Rollout role of an offline run: it puts the data's own responses on the bus."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from relax_core.ledger import Settlement
from relax_core.metrics import Metrics, prefixed
from relax_core.offline.losses import CHOSEN, REJECTED
from relax_core.pauses import Pauses
from relax_core.roles.role import RoleContext
from relax_core.roles.rollout import Rollout
from relax_core.sample import Group, Message, Prompt, Sample
from relax_core.seams.engine import Engine

HELD_OUT_STEP = 0
"""The bus's partition for held-out rows. Training begins at step 1."""
_ROWS_A_PUT = 64
_HELD_OUT_ROWS = 256
_HELD_OUT_ROWS_WITH_MEDIA = 64


class OfflineRollout(Rollout):
    """It has an engine only if a reward scores some evaluation set."""

    def __init__(self, context: RoleContext) -> None:
        task = context.task()
        engine = context.engine if task.eval_sets else lambda: cast(Engine, None)
        super().__init__(replace(context, task=lambda: task, engine=engine))

    async def generates(self) -> bool:
        return bool(self._task.eval_sets)

    async def held_out_sizes(self) -> dict[str, int]:
        return {name: len(prompts) for name, prompts in self._task.held_out.items()}

    async def put_held_out(self, name: str, start: int) -> int:
        """Put a batch of that set's rows on the bus, and return where the next one starts."""
        prompts = self._task.held_out[name]
        size = _HELD_OUT_ROWS_WITH_MEDIA if self._task.trained_media or prompts[start].media else _HELD_OUT_ROWS
        numbers = range(start, min(start + size, len(prompts)))
        await self._put(HELD_OUT_STEP, ((number, prompts[number]) for number in numbers))
        return numbers.stop

    async def sleep(self) -> None:
        if await self.generates():
            await super().sleep()

    async def wake(self) -> None:
        if await self.generates():
            await super().wake()

    async def _produce(self, step: int) -> tuple[Settlement, Metrics]:
        prompts = self._task.prompts
        assert prompts is not None
        numbers = self._issuer.issue(self._config.rollout_batch_size)
        groups = await self._put(step, ((number, prompts.draw(number)) for number in numbers))
        tokens = sum(sample.response_length for group in groups for sample in group.samples)
        sides = len({(group.id, sample.trajectory_id) for group in groups for sample in group.samples})
        metrics = {"groups_trained": len(groups), "response_tokens": tokens, "response_length": tokens / sides}
        return Settlement(issued=max(numbers) + 1, settled=numbers, trained=len(numbers)), prefixed("rollout", metrics)

    async def _put(self, step: int, prompts: Iterable[tuple[int, Prompt]]) -> Sequence[Group]:
        groups, pauses = [], Pauses()
        for number, prompt in prompts:
            groups.append(given_group(number, prompt))
            await pauses.if_due()  # Making a row, or decoding its media, takes time.
        for start in range(0, len(groups), _ROWS_A_PUT):
            await self._bus.put(step, *groups[start : start + _ROWS_A_PUT])
        await self._bus.seal(step)
        return groups


def given_group(number: int, prompt: Prompt) -> Group:
    """A row's responses as samples. The reward is 1 for a response to learn, and 0 for a rejected one."""
    is_pair = any(response.rejected for response in prompt.responses)
    samples = [
        replace(
            Sample.from_prompt(prompt, group_id=number, trajectory_id=REJECTED if response.rejected else CHOSEN),
            tokens=response.tokens,
            loss_mask=response.loss_mask,
            rollout_log_probs=np.zeros(len(response.tokens), dtype=np.float32),
            versions=np.full(len(response.tokens), -1, dtype=np.int64),
            media=response.media,
            pair_id=number if is_pair else None,
            prompt=response.texts[0],
            response=response.texts[-1],
            turns=_turns(response.texts[1:]),
            reward=0.0 if response.rejected else 1.0,
        )
        for response in prompt.responses
    ]
    return Group(number, samples)


def _turns(texts: Sequence[str]) -> list[Message]:
    roles = ("assistant", "context")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)] if len(texts) > 1 else []
