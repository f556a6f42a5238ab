"""From a prompt to a scored group."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from relax_core.collaborators import Scorer
from relax_core.sample import Group, Prompt, Sample, Status
from relax_core.seams.engine import Engine, Request, SamplingParams

Begun = Mapping[int, list[Sample]]
"""By group id, samples whose generation was interrupted, or finished without being used."""


@dataclass
class Launch:
    """Tasks by group id."""

    groups: dict[int, asyncio.Task[Group]] = field(default_factory=dict)
    samples: dict[int, list[asyncio.Task[Sample]]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class GroupSampler:
    """`stream` names the requests and, with the ids of group and trajectory, decides their seeds."""

    engine: Engine
    scorer: Scorer
    sampling: SamplingParams
    group_size: int
    stream: str
    min_version: int = 0

    @asynccontextmanager
    async def launch(self, prompts: Iterable[tuple[int, Prompt]], begun: Begun | None = None) -> AsyncIterator[Launch]:
        """Start a group for each numbered prompt. Leaving the block drops those still under way."""
        launch = Launch()
        try:
            # All requests are queued before the engine's first step, so its batches do not depend on timing.
            for group_id, prompt in prompts:
                starts = (begun or {}).get(group_id) or [
                    Sample.from_prompt(prompt, group_id=group_id, trajectory_id=i) for i in range(self.group_size)
                ]
                own = launch.samples[group_id] = [asyncio.create_task(self._generate(start)) for start in starts]
                launch.groups[group_id] = asyncio.create_task(self._score(group_id, own))
            yield launch
        finally:
            tasks = [*launch.groups.values(), *(task for own in launch.samples.values() for task in own)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def interrupt(self, launch: Launch, group_ids: Collection[int]) -> Begun:
        """End these groups' generation, and keep what they have, unscored."""
        for group_id in group_ids:
            launch.groups[group_id].cancel()
        names = [self._name(group_id, i) for group_id in group_ids for i in range(self.group_size)]
        await asyncio.gather(*map(self.engine.abort, names))
        return {
            group_id: [replace(await task, reward=None) for task in launch.samples[group_id]] for group_id in group_ids
        }

    async def _score(self, group_id: int, samples: list[asyncio.Task[Sample]]) -> Group:
        # Shielded, so that a group's scoring can be dropped while its tokens are kept.
        return Group(group_id, await self.scorer.score([asyncio.shield(sample) for sample in samples]))

    async def _generate(self, sample: Sample) -> Sample:
        name, done = self._name(sample.group_id, sample.trajectory_id), sample.response_length
        if not done or sample.status is Status.ABORTED:
            request = Request(
                id=name,
                tokens=sample.tokens.tolist(),
                sampling=replace(self.sampling, max_new_tokens=self.sampling.max_new_tokens - done),
                media=sample.media,
                seed=int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest()),
                session=f"{self.stream}/{sample.group_id}",
                resumed=done,
                min_version=self.min_version,
            )
            result = await self.engine.generate(request)
            sample.append_sampled(result.tokens, result.log_probs, result.versions)
            sample.status = result.status
            sample.response = result.text if result.tokens else sample.response
        # It gets no reward, and without an error it would be neither counted nor shown.
        sample.error = f"generation: the engine failed request {name}" if sample.status is Status.FAILED else None
        return sample

    def _name(self, group_id: int, trajectory_id: int) -> str:
        return f"{self.stream}/{group_id}/{trajectory_id}"
