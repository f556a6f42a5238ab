"""From a prompt to a scored group."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from relax_core.components import Agent, Scorer
from relax_core.episode import seed_of
from relax_core.roles.agent_loop import AgentLoop
from relax_core.sample import Group, Prompt, Sample, Status
from relax_core.seams.engine import Engine, Request, SamplingParams

PartialGroups = Mapping[int, list[Sample]]
"""By group id, samples whose generation was interrupted, or finished without being used."""


@dataclass
class Launch:
    """The tasks of the groups that were started together, by group id."""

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
    agent: Agent | None = None
    evaluation: bool = False
    return_routed_experts: bool = False
    return_sampling_mask: bool = False

    @asynccontextmanager
    async def launch(
        self, prompts: Iterable[tuple[int, Prompt]], partial: PartialGroups | None = None
    ) -> AsyncIterator[Launch]:
        """Start a group for each numbered prompt. Leaving the block drops those still under way."""
        launch = Launch()
        loop = self.agent and AgentLoop(self.agent, self.engine, evaluation=self.evaluation)
        episodes: list[asyncio.Task[list[Sample]]] = []
        try:
            # All requests are queued before the engine's first step, so its batches do not depend on timing.
            for group_id, prompt in prompts:
                if loop:
                    played = [
                        loop.start(prompt, self._request(group_id, i), group_id, i) for i in range(self.group_size)
                    ]
                    episodes += played
                    own = launch.samples[group_id] = [asyncio.create_task(_last_branch(task)) for task in played]
                    launch.groups[group_id] = asyncio.create_task(self._score_episodes(group_id, own, played))
                    continue
                starts = (partial or {}).get(group_id) or [
                    Sample.from_prompt(prompt, group_id=group_id, trajectory_id=i) for i in range(self.group_size)
                ]
                own = launch.samples[group_id] = [asyncio.create_task(self._generate(start)) for start in starts]
                launch.groups[group_id] = asyncio.create_task(self._score(group_id, own))
            yield launch
        finally:
            tasks = [*launch.groups.values(), *(task for own in launch.samples.values() for task in own), *episodes]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def interrupt(self, launch: Launch, group_ids: Collection[int]) -> PartialGroups:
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

    async def _score_episodes(
        self, group_id: int, last: list[asyncio.Task[Sample]], episodes: list[asyncio.Task[list[Sample]]]
    ) -> Group:
        """A trajectory is scored once, by its last branch, and the others share the outcome."""
        samples: list[Sample] = []
        for scored, episode in zip((await self._score(group_id, last)).samples, episodes, strict=True):
            *earlier, _ = episode.result()
            for branch in earlier:
                branch.share_score(scored)
            samples += [*earlier, scored]
        return Group(group_id, samples)

    async def _generate(self, sample: Sample) -> Sample:
        name, done = self._name(sample.group_id, sample.trajectory_id), sample.response_length
        if not done or sample.status is Status.ABORTED:
            request = replace(
                self._request(sample.group_id, sample.trajectory_id),
                tokens=sample.tokens.tolist(),
                sampling=replace(self.sampling, max_new_tokens=self.sampling.max_new_tokens - done),
                media=sample.media,
                resumed=done,
                routed_experts_start=sample.routed_length,
            )
            result = await self.engine.generate(request)
            sample.append_sampled(
                result.tokens, result.log_probs, result.versions, result.routed_experts, result.sampling_mask
            )
            sample.status = result.status
            sample.response = result.text if result.tokens else sample.response
        # It gets no reward, and without an error it would be neither counted nor shown.
        sample.error = f"generation: the engine failed request {name}" if sample.status is Status.FAILED else None
        return sample

    def _request(self, group_id: int, trajectory_id: int) -> Request:
        """All of a trajectory's request but its input."""
        name, session = self._name(group_id, trajectory_id), f"{self.stream}/{group_id}"
        return Request(
            id=name,
            tokens=(),
            sampling=self.sampling,
            seed=seed_of(name),
            session=session,
            min_version=self.min_version,
            return_routed_experts=self.return_routed_experts,
            return_sampling_mask=self.return_sampling_mask,
        )

    def _name(self, group_id: int, trajectory_id: int) -> str:
        return f"{self.stream}/{group_id}/{trajectory_id}"


async def _last_branch(episode: asyncio.Task[list[Sample]]) -> Sample:
    # Shielded, as a second cancellation would interrupt the episode while it cleans up after the first.
    return (await asyncio.shield(episode))[-1]
