"""From a prompt to a scored group."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from relax_core.collaborators import Scorer
from relax_core.sample import Group, Prompt, Sample, Status
from relax_core.seams.engine import Engine, Request, SamplingParams


@dataclass(frozen=True, kw_only=True)
class GroupSampler:
    """`stream` names the requests and, with the ids of group and trajectory, decides their seeds."""

    engine: Engine
    scorer: Scorer
    sampling: SamplingParams
    group_size: int
    stream: str

    @asynccontextmanager
    async def launch(self, prompts: Iterable[tuple[int, Prompt]]) -> AsyncIterator[list[asyncio.Task[Group]]]:
        """Start a group for each numbered prompt. Leaving the block drops those still under way."""
        samples: list[asyncio.Task[Sample]] = []
        groups: list[asyncio.Task[Group]] = []
        try:
            # All requests are queued before the engine's first step, so its batches do not depend on timing.
            for group_id, prompt in prompts:
                own = [asyncio.create_task(self._generate(prompt, group_id, i)) for i in range(self.group_size)]
                groups.append(asyncio.create_task(self._score(group_id, own)))
                samples += own
            yield groups
        finally:
            for task in (*groups, *samples):
                task.cancel()
            await asyncio.gather(*groups, *samples, return_exceptions=True)

    async def _score(self, group_id: int, samples: list[asyncio.Task[Sample]]) -> Group:
        return Group(group_id, await self.scorer.score(samples))

    async def _generate(self, prompt: Prompt, group_id: int, trajectory_id: int) -> Sample:
        name = f"{self.stream}/{group_id}/{trajectory_id}"
        seed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
        result = await self.engine.generate(Request(id=name, tokens=prompt.tokens, sampling=self.sampling, seed=seed))
        sample = Sample.from_prompt(prompt, group_id=group_id, trajectory_id=trajectory_id)
        sample.append_sampled(result.tokens, result.log_probs, result.versions)
        sample.response, sample.status = result.text, result.status
        if result.status is Status.FAILED:
            # It gets no reward, and without an error it would be neither counted nor shown.
            sample.error = f"generation: the engine failed request {name}"
        return sample
