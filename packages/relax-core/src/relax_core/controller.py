"""The Controller: starts the services and drives the run."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

from relax_core.errors import RewardError
from relax_core.ledger import Ledger
from relax_core.metrics import Metrics
from relax_core.sample import Group
from relax_core.seams.bus import SampleBus, read_step
from relax_core.service import Service


@dataclass(frozen=True)
class RunState:
    """What is committed together with the weights. `step` is also the weights' version."""

    step: int = 0
    ledger: Ledger = field(default_factory=Ledger)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    eval_first: bool = True
    eval_interval: int | None = None

    def evaluates_at(self, step: int) -> bool:
        return step == self.steps or (self.eval_interval is not None and step % self.eval_interval == 0)


class Recorder(Protocol):
    """Where a run's results go."""

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None: ...

    def wants_checkpoint(self, step: int) -> bool:
        """Asked after the step has been recorded."""
        ...

    def checkpoint(self, state: RunState) -> AbstractContextManager[Path]:
        """A directory for the trainer's files, committed with `state` when the block ends cleanly."""
        ...


class _StoppedError(Exception):
    pass


class Controller:
    """`services` are in the order in which a sample meets them, from `rollout` to `actor`.

    Evaluation needs only the first.
    """

    def __init__(
        self, services: Sequence[Service], bus: SampleBus, should_stop: Callable[[], bool] = lambda: False
    ) -> None:
        self._services = services
        self._rollout, self._actor = services[0], services[-1]
        self._bus = bus
        self._should_stop = should_stop

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start every service, and stop them afterwards."""
        async with AsyncExitStack() as started:
            for service in self._services:
                await service.start()
                started.push_async_callback(service.stop)
            yield

    async def restore(self, state: RunState, checkpoint: Path) -> None:
        """Give the trainer and the engine the weights that were committed with `state`."""
        await self._actor.call("load", checkpoint)
        await self._actor.call("publish", state.step)

    async def train(self, state: RunState, schedule: Schedule, recorder: Recorder) -> RunState:
        """Run the remaining steps, or until asked to stop. The state that comes back has been saved.

        Failing rewards leave the weights whole, so the steps so far are saved before their error is raised.
        """
        saved = state.step
        if state.step == 0 and schedule.eval_first and (metrics := await self.evaluate()):
            recorder.record(0, metrics, [])
        try:
            while state.step < schedule.steps:
                state, metrics, groups = await self.step(state)
                try:
                    if schedule.evaluates_at(state.step):
                        metrics |= await self.evaluate()
                finally:
                    # Before saving: a resume drops the rows that no checkpoint covers, but cannot make up any.
                    recorder.record(state.step, metrics, groups)
                if recorder.wants_checkpoint(state.step):
                    saved = await self._save(state, recorder)
        except _StoppedError:
            pass
        except RewardError:
            if saved != state.step:
                await self._save(state, recorder)
            raise
        if saved != state.step:
            await self._save(state, recorder)
        return state

    async def step(self, state: RunState) -> tuple[RunState, Metrics, list[Group]]:
        """Sample, train and hand the engine the new weights."""
        step, began = state.step + 1, perf_counter()
        # An attempt that was stopped or failed may have left some of its groups behind.
        await self._bus.clear(step)
        ledger, metrics = await self._generate("produce", step, state.ledger)
        await self._rollout.call("sleep")
        metrics["perf/rollout_seconds"] = perf_counter() - began
        for service in self._services[1:]:
            role_began = perf_counter()
            metrics |= await service.call("process", step)
            metrics[f"perf/{service.name}_seconds"] = perf_counter() - role_began
        await self._rollout.call("wake")
        await self._actor.call("publish", step)
        groups = await read_step(self._bus, step, "controller", ["advantages"])
        await self._bus.clear(step)
        metrics["perf/step_seconds"] = perf_counter() - began
        return RunState(step, ledger), metrics, groups

    async def evaluate(self) -> Metrics:
        """The evaluation sets' figures, or none if the run was asked to stop meanwhile."""
        with suppress(_StoppedError):
            return dict(await self._generate("evaluate"))
        return {}

    async def _save(self, state: RunState, recorder: Recorder) -> int:
        with recorder.checkpoint(state) as directory:
            await self._actor.call("save", directory)
        return state.step

    async def _generate(self, method: str, *args: Any) -> Any:
        """Call the Rollout role. It changes nothing that is saved, so a request to stop need not wait for it."""
        call = asyncio.create_task(self._rollout.call(method, *args))
        try:
            while not self._should_stop():
                if (await asyncio.wait([call], timeout=0.2))[0]:
                    return call.result()
            raise _StoppedError
        finally:
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
