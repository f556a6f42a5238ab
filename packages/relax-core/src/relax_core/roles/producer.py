"""Generates, scores and filters groups in one of the Rollout's processes. The Rollout decides which are trained."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from relax_core.components import Task
from relax_core.pauses import Pauses
from relax_core.roles.group_sampler import GroupSampler, Launch
from relax_core.roles.role import RoleContext
from relax_core.sample import Group, Prompt, Sample, oldest_version, trainable_trajectories
from relax_core.sample_parts import Part, pack, unpack

_EVAL_PROMPTS_WITH_MEDIA = 64


@dataclass(frozen=True)
class Scored:
    """A group and its fate. To another process it travels with only its `parts`."""

    group: Group
    parts: Collection[Part]
    failure: str | None = None
    """Why none of its samples can be trained."""
    filtered: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (pack(self.group, self.parts), self.parts, self.failure, self.filtered)


def _unpacked(packed: Mapping[str, bytes], *rest: Any) -> Scored:
    return Scored(unpack(packed), *rest)


@dataclass(frozen=True)
class Finished:
    """A group that is never chosen has no effect: in its own process the filter waits for `result`, as errors do."""

    number: int
    result: Callable[[], Scored]

    def __reduce__(self) -> tuple[Any, ...]:
        from relax_core.cluster.outcome import Outcome

        try:
            outcome = Outcome.of_value(self.result())
        except Exception as error:
            outcome = Outcome.of_error(error)
        return Finished, (self.number, outcome.unwrap)


@dataclass
class _Round:
    sampler: GroupSampler
    launch: Launch
    closing: AsyncExitStack
    finished: asyncio.Queue[int]


class Producer:
    """A step has one round open at a time. `interrupt` keeps samples here, so a number keeps its Producer."""

    def __init__(self, context: RoleContext, task: Task) -> None:
        config = context.config
        task.connect(context.runtime)
        self._config, self._task, self._bus, self._index = config, task, context.bus, context.rank
        # A prompt sampler of the user's may read a sample's tokens.
        self._parts: list[Part] = ["text", "tokens"] if "." in config.prompt_sampler else ["text"]
        self._rounds: dict[int, _Round] = {}
        self._interrupted: dict[int, list[Sample]] = {}
        self._sampler = GroupSampler(
            engine=context.engine(),
            scorer=task.rewards,
            sampling=config.sampling,
            group_size=config.n_samples_per_prompt,
            stream=f"train/{config.seed}",
            agent=task.agent,
            return_routed_experts=config.use_rollout_routing_replay,
            return_sampling_mask=config.keep_sampling_mask,
        )

    async def launch(self, step: int, numbers: Sequence[int], carried: Collection[int]) -> None:
        """Open a round. The groups that are `carried` go on from where they were interrupted."""
        prompts = self._task.prompts
        assert prompts is not None
        drawn, pauses = [], Pauses()
        for number in numbers:
            drawn.append((number, prompts.draw(number)))
            await pauses.if_due()
        sampler = replace(self._sampler, min_version=max(0, step - 1 - self._config.max_staleness))
        begun = {number: self._interrupted.pop(number) for number in numbers if number in self._interrupted}
        fresh_enough = {
            number: own
            for number, own in begun.items()
            if number in carried and oldest_version(own, step) >= sampler.min_version
        }
        launch = await (closing := AsyncExitStack()).enter_async_context(sampler.launch(drawn, fresh_enough))
        self._rounds[step] = opened = _Round(sampler, launch, closing, asyncio.Queue())
        for number, task in launch.groups.items():
            task.add_done_callback(partial(_announce, opened.finished, number))

    async def finished(self, step: int) -> list[Finished]:
        """Wait for groups of the round that no call has returned yet."""
        queue, tasks = self._rounds[step].finished, self._rounds[step].launch.groups
        numbers = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
        return [Finished(number, partial(self._judged, tasks[number])) for number in numbers]

    async def put(self, step: int, orders: Mapping[int, int]) -> None:
        """Put these finished groups on the bus, each with its `order`."""
        groups = self._rounds[step].launch.groups
        await self._bus.put(step, *(replace(groups[n].result(), order=order) for n, order in orders.items()))

    async def interrupt(self, step: int, numbers: Collection[int]) -> None:
        opened = self._rounds[step]
        self._interrupted |= await opened.sampler.interrupt(opened.launch, numbers)

    async def end(self, step: int) -> None:
        """Drop what is left of the round, if there is one."""
        if opened := self._rounds.pop(step, None):
            await opened.closing.aclose()

    async def answer(self, name: str, version: int) -> list[Scored]:
        """This Producer's share of an evaluation set, without its media."""
        config, prompts = self._config, self._task.eval_sets[name]
        sampler = replace(
            self._sampler,
            sampling=config.eval_sampling(config.sampling),
            group_size=config.n_samples_per_eval_prompt,
            stream=f"eval/{config.seed}/{name}",
            min_version=version,
            evaluation=True,
            return_routed_experts=False,
            return_sampling_mask=False,
        )
        groups: list[Group] = []
        for batch in _eval_batches(
            (n, prompts[n]) for n in range(self._index, len(prompts), config.rollout_processes)
        ):
            async with sampler.launch(batch) as launch:
                groups += [await task for task in launch.groups.values()]
            for sample in (sample for group in groups[-len(batch) :] for sample in group.samples):
                sample.media = ()
        return [Scored(group, ["text"]) for group in groups]

    async def sleep(self) -> None:
        await self._sampler.engine.sleep()

    async def wake(self) -> None:
        await self._sampler.engine.wake()

    async def close(self) -> None:
        async with AsyncExitStack() as closing:
            for part in (self._sampler.scorer, self._sampler.agent, self._sampler.engine):
                if part is not None:
                    closing.push_async_callback(part.close)
            for step in list(self._rounds):
                closing.push_async_callback(self.end, step)

    def _judged(self, task: asyncio.Task[Group]) -> Scored:
        group = task.result()
        if not (scored := [branches[-1] for branches in trainable_trajectories([group])]):
            return Scored(group, self._parts, failure=(group.samples[0].error or "no response").partition(":")[0])
        group_filter = self._task.group_filter
        return Scored(group, self._parts, filtered=(group_filter(scored) if group_filter else None) or None)


def _announce(finished: asyncio.Queue[int], number: int, _: object) -> None:
    finished.put_nowait(number)


def _eval_batches(prompts: Iterable[tuple[int, Prompt]]) -> Iterator[list[tuple[int, Prompt]]]:
    """All at once unless they have media, which would fill the memory."""
    batch, with_media = [], 0
    for number, prompt in prompts:
        batch.append((number, prompt))
        with_media += bool(prompt.media)
        if with_media == _EVAL_PROMPTS_WITH_MEDIA:
            yield batch
            batch, with_media = [], 0
    if batch:
        yield batch
