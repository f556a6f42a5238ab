"""The steps that are being sampled. Synchronous training is a pipeline that looks no step ahead."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Self

from relax_core.arrivals import Arrivals
from relax_core.curriculum.memory import CommittedMemory
from relax_core.errors import RunError
from relax_core.job_config import JobConfig
from relax_core.ledger import Ledger, Settlement
from relax_core.metrics import Metrics
from relax_core.roles.role import Stage
from relax_core.roles.rollout import Rollout
from relax_core.roles.table import stages, streamed_roles
from relax_core.seams.bus import SampleBus
from relax_core.service import cancel_all, together


@dataclass(frozen=True, kw_only=True)
class Pacing:
    takes_turns: bool = True
    """The engines sleep while the other roles work."""
    lookahead: int = 0
    """Steps that may be sampled beyond the one that is trained next."""
    streamed: frozenset[str] = frozenset()
    """Roles that work on a step's groups as they arrive, as they do not depend on the policy's weights."""
    bus_timeout: float | None = None
    trains_early: bool = False
    """The trainer starts on a step's groups as they arrive."""
    summaries: bool = False
    """The driver reads only what it records of a sample, and so not its tokens."""
    offline: bool = False
    """Steps come from the data, so the engines get their turn, and the weights, only to evaluate."""

    @classmethod
    def in_process(cls, config: JobConfig) -> Self:
        return cls(lookahead=int(config.is_offline), offline=config.is_offline)

    @classmethod
    def on_cluster(cls, config: JobConfig) -> Self:
        streamed = streamed_roles(config)
        # Another stage's turn, or a second update, needs the weights as they were and so the whole step first.
        is_alone = len(streamed) == len(stages(config.roles)) and config.updates_per_step == 1
        return cls(
            takes_turns=config.takes_turns,
            lookahead=1 if config.is_offline else 0 if config.takes_turns else config.max_staleness,
            offline=config.is_offline,
            streamed=streamed,
            trains_early=is_alone and not (config.takes_turns or config.is_offline),
            summaries=True,
            bus_timeout=config.bus_timeout,
        )


class Pipeline:
    def __init__(
        self, rollout: Rollout, streamed: Sequence[Stage], bus: SampleBus, config: JobConfig, pacing: Pacing
    ) -> None:
        self._config = config
        self._arrivals: dict[int, Arrivals] = {}
        self._rollout, self._streamed, self._bus, self._pacing = rollout, streamed, bus, pacing
        self._tasks: dict[int, asyncio.Task[tuple[Settlement, Metrics]]] = {}

    async def start(self, step: int, last_step: int, ledger: Ledger, memory: CommittedMemory) -> Arrivals:
        """Have `step` and those that may be ahead of it sampled, once the engines have the weights before it."""
        # The memory may be large, so it is sent only after a resume, a restart or a step that was given up.
        if not self._tasks and await self._rollout.begin(ledger) not in (None, memory.revision):
            await self._rollout.recall(memory)
        for ahead in range(step, min(step + self._pacing.lookahead, last_step) + 1):
            if ahead not in self._tasks:
                # An attempt that was stopped or failed may have left some of its groups behind.
                if abandoned := self._arrivals.pop(ahead, None):
                    await cancel_all([abandoned.task])
                await self._bus.clear(ahead)
                self._tasks[ahead] = asyncio.create_task(self._sample(ahead))
                self._arrivals[ahead] = Arrivals(ahead, self._config, self._bus, summaries=self._pacing.summaries)
        self._arrivals.pop(step - 1, None)
        return self._arrivals[step]

    async def take(self, step: int) -> tuple[Settlement, Metrics]:
        """Wait until a step that has been started is on the bus."""
        if self._pacing.bus_timeout:
            await self._expect_groups(step, self._pacing.bus_timeout)
        return await self._tasks.pop(step)

    async def drop(self) -> None:
        """Give up the steps under way. Their prompts were never committed, so they are issued again."""
        tasks = [*self._tasks.values(), *(arrivals.task for arrivals in self._arrivals.values())]
        self._tasks, self._arrivals = {}, {}
        await cancel_all(tasks)

    async def _sample(self, step: int) -> tuple[Settlement, Metrics]:
        (settlement, metrics), *others = await together(
            [self._produce(step), *(stage.process(step) for stage in self._streamed)]
        )
        return settlement, metrics | {name: value for other in others if other for name, value in other.items()}

    async def _produce(self, step: int) -> tuple[Settlement, Metrics]:
        began = perf_counter()
        settlement, metrics = await self._rollout.produce(step)
        return settlement, metrics | {"perf/rollout_seconds": perf_counter() - began}

    async def _expect_groups(self, step: int, timeout: float) -> None:
        groups, deadline = 0, monotonic() + timeout
        while not (await asyncio.wait([self._tasks[step]], timeout=min(timeout, 1)))[0]:
            if (now := await self._bus.count(step)) > groups:
                groups, deadline = now, monotonic() + timeout
            elif monotonic() > deadline:
                raise RunError(
                    f"The bus has had no new group for {timeout:g} s, and holds {groups} of step {step}. Generation "
                    "or a reward is stuck or slow, or a filter drops everything. Check the reward's server first; "
                    "if all is only slow, raise --bus-timeout."
                )
