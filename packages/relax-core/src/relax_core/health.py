"""Heartbeats, and the budget of restarts."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from relax_core.errors import RunError, ServiceLostError
from relax_core.host import Host
from relax_core.proxy import client
from relax_core.service import Service

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0


@dataclass(kw_only=True, eq=False)
class HealthMonitor:
    """Finds dead and frozen services and fails them. Whoever owns a service restarts it."""

    timeout: float
    max_restarts: int
    on_report: Callable[[str, dict[str, Any]], None] = lambda name, report: None
    """Gets what each role's `heartbeat` returns."""
    on_unhealthy: Callable[[str, str], object] = lambda name, cause: None
    """Gets a name and a cause before each restart."""

    def __post_init__(self) -> None:
        self.causes: list[str] = []
        """Why each restart so far was needed."""
        self._watched: dict[Service, asyncio.Task[None]] = {}
        self._fatal: BaseException | None = None

    @property
    def services(self) -> list[Service]:
        return list(self._watched)

    def watch(self, service: Service) -> None:
        self._watched[service] = asyncio.create_task(self._listen(service))

    def forget(self, service: Service) -> None:
        if task := self._watched.pop(service, None):
            task.cancel()

    def close(self) -> None:
        for service in self.services:
            self.forget(service)

    def report(self, error: ServiceLostError) -> None:
        """Fail the services that someone else has found lost."""
        for service in self._watched:
            if not set(service.members).isdisjoint(error.names):
                service.fail(error)

    async def lost(self, services: Iterable[Service]) -> list[Service]:
        """Those that give no heartbeat when asked now. Raises the error that has ended the run, if one has."""
        services = list(services)
        await asyncio.gather(*map(self._probe, services))
        if self._fatal:
            raise self._fatal
        return [service for service in services if service.failure]

    async def count_restart(self, name: str, error: BaseException) -> None:
        """Raises RunError if the budget is spent."""
        self.causes.append(f"{name}: {error}")
        try:
            result = await asyncio.to_thread(self.on_unhealthy, name, str(error))
            if inspect.isawaitable(result):
                await result
        except Exception as failure:
            logger.warning("on_unhealthy raised %r.", failure)
        if len(self.causes) > self.max_restarts:
            raise RunError(
                f"{name} was lost, and all {self.max_restarts} restarts of --max-restarts are used. "
                f"The first cause was {self.causes[0].rstrip('.')}. Fix that, and continue with --load. "
                "A process that dies with no message has most often run out of memory."
            )
        logger.warning("Restart %d of %d, for %s", len(self.causes), self.max_restarts, self.causes[-1])

    def abort(self, error: BaseException) -> None:
        """End the run from a background task: the Controller's calls raise `error`."""
        self._fatal = self._fatal or error
        for service in self._watched:
            service.fail(error if isinstance(error, RunError) else RunError(str(error)))

    async def _listen(self, service: Service) -> None:
        while True:
            await self._probe(service)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _probe(self, service: Service) -> None:
        if not service.running or service.failure:
            return
        try:
            async with asyncio.timeout(self.timeout):
                self.on_report(service.name, await client(Host, service.call).heartbeat())
        except TimeoutError:
            cause = f"no heartbeat for {self.timeout:g} s (--heartbeat-timeout)"
            service.fail(ServiceLostError(cause, tuple(service.members)))
        except Exception as error:
            service.fail(ServiceLostError(str(error), tuple(service.members)))
