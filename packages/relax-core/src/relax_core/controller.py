"""The Controller: starts the services and drives the run."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol, Self, TypeVar, cast

from relax_core.curriculum.memory import CommittedMemory
from relax_core.errors import RunError, ServiceLostError
from relax_core.feed import Feed
from relax_core.health import HealthMonitor
from relax_core.job_config import JobConfig
from relax_core.ledger import Ledger
from relax_core.lockstep import Lockstep
from relax_core.metrics import Metrics
from relax_core.offline.evaluation import HeldOutLoss
from relax_core.offline.rollout import OfflineRollout
from relax_core.pipeline import Pacing, Pipeline
from relax_core.recovery import Recovery
from relax_core.roles.actor import Actor
from relax_core.roles.role import BackgroundSaver, Learner, LearnerRole, Role, Stage, StageRole
from relax_core.roles.table import ACTOR, ROLLOUT, stages
from relax_core.sample import Group, Sample
from relax_core.saves import Saves
from relax_core.seams.bus import SampleBus
from relax_core.service import Service, cancel_all, together
from relax_core.stage_caller import StageCaller

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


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

    def checkpoint(self, state: RunState) -> AbstractContextManager[Path]:
        """A directory for the trainer's files, committed with `state` when the block ends cleanly.

        Later steps may be recorded while the block is open, and it ends on another thread. One is open at a time.
        """

    def rewind(self) -> tuple[RunState, Path | None]:
        """Forget the steps after the last checkpoint, and return it. With none, that is the start of the run."""


class _StoppedError(Exception):
    pass


class Controller:
    """`services` gives each role's service, in the order of `JobConfig.roles`. Several roles may share one.

    With a `health` monitor, services that are lost are started again.
    """

    def __init__(
        self,
        services: Mapping[Role[Any], Service],
        bus: SampleBus,
        config: JobConfig,
        should_stop: Callable[[], bool] = lambda: False,
        *,
        pacing: Pacing | None = None,
        health: HealthMonitor | None = None,
        bus_service: Service | None = None,
    ) -> None:
        self.version = 0
        """The weights that were last published."""
        self.on_evaluation: Callable[[int, Mapping[str, Sequence[Sample]]], None] | None = None
        """Is given the version and each set's samples, whenever an evaluation ends."""
        self._trained = 0
        """The weights that the trainer has. In an offline run they are published only for an evaluation."""
        self._is_updating = False
        """Whether the learners' weights may be ahead of the last step that was counted."""
        self._is_trainers_turn = False
        self._restored: tuple[RunState, Path | None] = RunState(), None
        self._sampler_memory, self._lockstep, self._config = CommittedMemory(), Lockstep(), config
        self._ranks: list[int | None] = []
        """The trainer's answer to `ranks`, once it has been asked."""
        self._services, self._bus, self._should_stop, self._health = services, bus, should_stop, health
        self._pacing = pacing = pacing or Pacing()
        self._rollout, self._actor = ROLLOUT.client(services[ROLLOUT]), cast(Actor, ACTOR.client(services[ACTOR]))
        stage_roles = stages(services)
        learner_roles = [role for role in stage_roles if isinstance(role, LearnerRole)]

        def caller(role: StageRole[Stage]) -> StageCaller:
            has_turn = services[role] is services[ACTOR] and role.name not in pacing.streamed
            return StageCaller(role, services[role], bus, config, self._lockstep if has_turn else None)

        self._in_turn = [caller(role) for role in stage_roles if role.name not in pacing.streamed]
        self._learners: list[Learner] = [role.client(services[role]) for role in learner_roles]
        self._checkpointed: list[Learner | Actor] = [*self._learners, self._actor]
        self._bus_services = [bus_service] if bus_service else []
        self._all_services = [*self._bus_services, *dict.fromkeys(services.values())]
        background = [role.client(services[role]) for role in learner_roles if role.saves_in_background]
        blocking = [role.client(services[role]) for role in learner_roles if not role.saves_in_background]
        self._saves = Saves(cast(list[BackgroundSaver], [*background, self._actor]), blocking)
        self._sampling_services = [services[role] for role in services if role not in (*stage_roles, ACTOR)]
        self._learning_services = list(dict.fromkeys(services[role] for role in (*learner_roles, ACTOR)))
        self._recovery = Recovery(
            health=health,
            bus=self._bus_services,
            rollout=services[ROLLOUT],
            actor=services[ACTOR],
            learners=self._learning_services,
            takes_turns=pacing.takes_turns,
        )
        streamed = [caller(role) for role in stage_roles if role.name in pacing.streamed]
        self._pipeline = Pipeline(self._rollout, streamed, bus, config, pacing)
        writers = [caller(role) for role in stage_roles if role.writes]
        offline = cast(OfflineRollout, self._rollout), writers, services[ACTOR], bus, config, self._lockstep
        self._held_out = HeldOutLoss(*offline) if pacing.offline else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Start every service that is not running yet, and stop them all afterwards."""
        async with AsyncExitStack() as started:
            for service in self._all_services:
                if not service.running:
                    await service.start()
                started.push_async_callback(service.stop)
            if self._health:
                started.callback(self._health.close)
                for service in self._all_services:
                    self._health.watch(service)
            started.push_async_callback(self._pipeline.drop)
            yield self

    async def restore(self, state: RunState, checkpoint: Path | None) -> None:
        """Give the trainer and the engines the weights that were committed with `state`."""
        self._restored = state, checkpoint
        while True:
            try:
                return await self._recovery.unless_learner_lost(self._restore(state, checkpoint))
            except Exception as error:
                await self._restart_lost(error, self._all_services)

    async def _restore(self, state: RunState, checkpoint: Path | None) -> None:
        await self._yield_to_trainer()
        if checkpoint:
            await together(role.load(checkpoint.absolute()) for role in self._checkpointed)
        self._sampler_memory = await asyncio.to_thread(CommittedMemory.load, checkpoint if state.step else None)
        await self._publish(state.step)
        self._trained, self._is_updating, self._lockstep.unfinished = state.step, False, 0

    async def train(self, state: RunState, schedule: Schedule, recorder: Recorder) -> RunState:
        """Run the remaining steps, or until asked to stop. The state that comes back has been saved.

        A failure that leaves the weights whole, such as one of sampling or of rewards, is raised after a save.
        """
        async with self._saves.finishing():
            return await self._train(state, schedule, recorder)

    async def _train(self, state: RunState, schedule: Schedule, recorder: Recorder) -> RunState:
        saved = state.step
        if state.step == 0 and schedule.eval_first and (metrics := await self.evaluate()):
            recorder.record(0, metrics, [])
        while state.step < schedule.steps:
            try:
                await self._saves.check()
                state, metrics, groups = await self._recovery.unless_learner_lost(self.step(state, schedule.steps))
                try:
                    if schedule.evaluates_at(state.step):
                        metrics |= await self.evaluate()
                finally:
                    # Record before saving: a resume can drop rows that no checkpoint covers, but cannot add any.
                    recorder.record(state.step, metrics, groups)
                if state.step == schedule.steps or recorder.wants_checkpoint(state.step):
                    saved = state.step  # A save that fails is not tried again.
                    await self._save(state, recorder, wait=state.step == schedule.steps)
            except _StoppedError:
                await self._pipeline.drop()
                if saved != state.step:
                    await self._save(state, recorder)
                break
            except Exception as error:
                try:
                    restarted = await self._restart_lost(error, self._all_services)
                except Exception:
                    if saved != state.step:
                        await self._save_if_whole(state, recorder)
                    raise
                if self._services[ACTOR] in restarted:
                    await self._saves.settle()
                    state, checkpoint = await asyncio.to_thread(recorder.rewind)
                    saved = state.step
                    logger.warning("The trainer goes back to step %d.", state.step)
                    await self.restore(state, checkpoint)
        return state

    async def step(self, state: RunState, last_step: int = 0) -> tuple[RunState, Metrics, list[Group]]:
        """Sample, train and hand the engines the new weights. Steps up to `last_step` may be sampled ahead.

        Once the trainer has begun an update, nothing but the loss of a learner can stop the step from being counted.
        """
        step, began, pacing = state.step + 1, perf_counter(), self._pacing
        if not pacing.offline:
            await self._yield_to_engines()
        self._ranks = self._ranks or [await self._actor.ranks()]
        starting = self._pipeline.start(step, max(step, last_step), state.ledger, self._sampler_memory)
        arrivals = await self._unless_stopped(starting)
        feed = Feed(step, self._config, self._bus, self._actor, self._lockstep, self._ranks[0], arrivals)
        sampling = together([self._pipeline.take(step), *([feed.stream()] if pacing.trains_early else [])])
        (settlement, metrics), *_ = await self._unless_stopped(sampling)
        await self._yield_to_trainer()
        for stage in self._in_turn:
            role_began = perf_counter()
            metrics |= await self._unless_bus_lost(stage.process(step))
            metrics[f"perf/{stage.role.name}_seconds"] = perf_counter() - role_began
        role_began = perf_counter()
        await self._unless_bus_lost(feed.fetch_the_rest())
        self._is_updating = True
        for result in await together([feed.train(), *(self._unless_bus_lost(r.learn(step)) for r in self._learners)]):
            metrics |= result or {}
        sync_began = perf_counter()
        metrics["perf/actor_seconds"] = sync_began - role_began
        self._trained = step
        await together([self._clear(step), *([] if pacing.offline else [self._publish(step)])])
        if not pacing.offline:
            metrics["perf/sync_seconds"] = perf_counter() - sync_began
        metrics["perf/step_seconds"] = perf_counter() - began
        self._sampler_memory.commit(settlement.learned)
        state, self._is_updating = RunState(step, state.ledger.after(settlement)), False
        return state, metrics, feed.groups

    async def evaluate(self) -> Metrics:
        """The evaluation sets' metrics, or none if the run was asked to stop meanwhile."""
        while True:
            try:
                return await self._recovery.unless_learner_lost(self._evaluate())
            except _StoppedError:
                return {}
            except Exception as error:
                # Weights that are in no checkpoint are gone with their trainer, and `train` goes back to one.
                gone = [] if self._trained == self._restored[0].step else self._learning_services
                if gone and self._lockstep.unfinished:
                    raise
                among = [service for service in self._all_services if service not in gone]
                if self._services[ACTOR] in await self._restart_lost(error, among):
                    await self.restore(*self._restored)

    async def _evaluate(self) -> Metrics:
        metrics = await self._measure_held_out(self._held_out) if self._held_out else {}
        await self._yield_to_engines()
        scores, samples = await self._unless_stopped(self._rollout.evaluate_with_samples(self.version))
        if samples and self.on_evaluation:
            self.on_evaluation(self.version, samples)
        return metrics | scores

    async def _measure_held_out(self, held_out: HeldOutLoss) -> Metrics:
        """The trainer's half of an offline run's evaluation. It ends by handing any engines the weights."""
        await self._yield_to_trainer()
        metrics = await self._unless_bus_lost(held_out.measure(self._should_stop))
        if metrics is None:
            raise _StoppedError
        if await held_out.rollout.generates():
            await self._publish(self._trained)
        return metrics

    async def _yield_to_engines(self) -> None:
        """The trainer gives up its memory when it publishes its weights, unless a loss cut its turn short."""
        if self._pacing.takes_turns:
            if self._is_trainers_turn and not self._pacing.offline:
                await self._actor.sleep()
            self._is_trainers_turn = False
            await self._rollout.wake()

    async def _yield_to_trainer(self) -> None:
        if self._pacing.takes_turns:
            await self._rollout.sleep()
            self._is_trainers_turn = True
            await self._actor.wake()

    async def _publish(self, version: int) -> None:
        self.version = min(self.version, version)  # After a rewind, no engine may wait for a version that is gone.
        try:
            await self._actor.publish(version)
        except ServiceLostError as error:
            if not (self._health and error.names and set(error.names).isdisjoint(self._services[ACTOR].members)):
                raise
            self._health.report(error)  # The other receivers have the weights.
        self.version, self._is_trainers_turn = version, False

    async def _restart_lost(self, error: Exception, among: Sequence[Service]) -> list[Service]:
        await self._pipeline.drop()
        # A call that was cut short may have left an update half made, or a rank in a collective.
        is_torn = self._is_updating or bool(self._lockstep.unfinished)
        # If the restart fails half-way, a new trainer may be running that must not be saved.
        was_updating, self._is_updating = self._is_updating, True
        lives = [service.started_at for service in self._learning_services]
        try:
            return await self._recovery.restart_lost(error, among, with_learners=is_torn)
        finally:
            if lives == [service.started_at for service in self._learning_services if service.running]:
                self._is_updating = was_updating

    async def _save(self, state: RunState, recorder: Recorder, *, wait: bool = True) -> None:
        await self._saves.save(state.step, recorder.checkpoint(state), self._sampler_memory, wait=wait)

    async def _save_if_whole(self, state: RunState, recorder: Recorder) -> None:
        if (
            self._is_updating
            or self._lockstep.unfinished
            or any(service.failure for service in self._learning_services)
        ):
            return
        try:
            await self._saves.settle()
            await self._save(state, recorder)
        except Exception as error:  # The failure that ends the run is the one to raise.
            logger.warning("Step %d could not be saved: %s", state.step, error)

    async def _clear(self, step: int) -> None:
        with suppress(RunError):  # The step counts even if the bus has just been lost. The next one will find that.
            await self._unless_bus_lost(self._bus.clear(step))

    async def _unless_bus_lost(self, work: Coroutine[Any, Any, Result]) -> Result:
        """A call to a bus that is lost would wait for ever."""
        if not self._bus_services:
            return await work
        call, loss = asyncio.create_task(work), asyncio.create_task(self._bus_services[0].failed())
        try:
            await asyncio.wait([call, loss], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise loss.result()
            return call.result()
        finally:
            await cancel_all([call, loss])

    async def _unless_stopped(self, generation: Coroutine[Any, Any, Result]) -> Result:
        """Generation changes nothing that is saved, so a request to stop need not wait for it."""
        call = asyncio.create_task(generation)
        try:
            while not self._should_stop():
                # A signal may have reached the reward's processes too, so a result that came with it is dropped.
                if (await asyncio.wait([call], timeout=0.2))[0] and not self._should_stop():
                    return call.result()
                for service in (*self._bus_services, *self._sampling_services[1:]):
                    if service.failure:  # A lost bus or a frozen judge would leave the roles waiting for ever.
                        raise service.failure
            raise _StoppedError
        finally:
            await cancel_all([call])
