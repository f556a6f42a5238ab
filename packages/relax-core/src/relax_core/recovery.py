"""Which services are restarted after a loss, and in what order."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from relax_core.errors import ServiceLostError
from relax_core.health import HealthMonitor
from relax_core.roles.table import ROLLOUT
from relax_core.service import Service, cancel_all, together

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """Without a `health` monitor, nothing is recovered."""

    health: HealthMonitor | None
    bus: Sequence[Service]
    """Its service, if it has one."""
    rollout: Service
    actor: Service
    learners: Sequence[Service]
    """The services whose state is in the checkpoints, `actor` among them."""
    takes_turns: bool

    async def unless_learner_lost(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Whatever `work` waits for may itself be waiting for weights, which a lost trainer will never send."""
        if not self.health:
            return await work
        task = asyncio.create_task(work)
        losses = [asyncio.create_task(service.failed()) for service in self.learners]
        either: list[asyncio.Task[Any]] = [task, *losses]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise next(loss.result() for loss in losses if loss.done())
        finally:
            await cancel_all(either)

    async def restart_lost(self, error: Exception, among: Sequence[Service], *, with_learners: bool) -> list[Service]:
        """Raises `error` unless a lost service explains it. A rank whose peer has died may raise anything."""
        if not (health := self.health):
            raise error
        lost = await health.lost(among)
        if not lost and isinstance(error, ServiceLostError):
            health.report(error)  # It answers the driver, but one of its peers cannot reach it.
            lost = [service for service in among if service.failure]
        if not (lost and (isinstance(error, ServiceLostError) or self.actor in lost)):
            raise error
        for service in lost:
            await health.count_restart(service.name, service.failure or error)
        if with_learners or any(learner in lost for learner in self.learners):
            # The learners share their checkpoints, so they go back to one together.
            lost += [learner for learner in self.learners if learner not in lost]
        first = [service for service in lost if service in self.bus]  # The others connect to it.
        last = [self.actor] if self.takes_turns and self.actor in lost else []
        for services in (first, [service for service in lost if service not in (*first, *last)]):
            await together(map(health.start, services))
        if last:
            await self._free_shared_gpus(health)
            await health.start(self.actor)
        return lost

    async def _free_shared_gpus(self, health: HealthMonitor) -> None:
        while True:
            try:
                return await ROLLOUT.client(self.rollout).sleep()
            except ServiceLostError as error:
                await health.count_restart(self.rollout.name, error)
                await health.start(self.rollout)
