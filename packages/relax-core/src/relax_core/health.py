"""Heartbeats, and the budget of restarts."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any

from relax_core.errors import RunError, ServiceLostError
from relax_core.seams.runtime import RelayingRuntime, Runtime
from relax_core.service import Service, cancel_all

logger = logging.getLogger(__name__)

MAX_START_ATTEMPTS = 3
_HEARTBEAT_SECONDS = 1.0
_ROUND_SECONDS = 10.0
"""The longest wait for a relayed round of heartbeats."""
_TOGETHER_SECONDS = 30.0


@dataclass(frozen=True)
class _Process:
    """A member of a service in one of its lives. What is heard of it says nothing about its replacement."""

    service: Service
    name: str
    started_at: float

    @property
    def is_current(self) -> bool:
        return self.service.running and not self.service.failure and self.service.started_at == self.started_at


@dataclass
class _Incident:
    """Services that were lost together, as those of one node are."""

    time: float = -math.inf
    names: set[str] = field(default_factory=set)


@dataclass(kw_only=True, eq=False)
class HealthMonitor:
    """Finds dead and frozen services and fails them. Whoever owns a service restarts it.

    Heartbeats are relayed through the processes themselves. Only one whose answer is missing is asked directly, and
    only that decides, so no process is blamed for its relay.
    """

    timeout: float
    max_restarts: int
    on_report: Callable[[str, dict[str, Any]], None] = lambda name, report: None
    """Gets what the `heartbeat` of each service's first member returns."""
    on_unhealthy: Callable[[str, str], object] = lambda name, cause: None
    """Gets a name and a cause before each restart."""
    on_loss: Callable[[ServiceLostError], Awaitable[None]] | None = None
    """Is awaited before lost processes are discarded, when their stacks can still be read."""

    def __post_init__(self) -> None:
        self.causes: list[str] = []
        """Why each service so far had to be restarted."""
        self._restarts, self._incident = 0, _Incident()
        self._watched: dict[Service, None] = {}
        self._listener: asyncio.Task[None] | None = None
        self._probes: dict[_Process, asyncio.Task[None]] = {}
        self._fatal: BaseException | None = None

    @property
    def services(self) -> list[Service]:
        return list(self._watched)

    def watch(self, service: Service) -> None:
        self._watched[service] = None
        self._listener = self._listener or asyncio.create_task(self._listen())

    def forget(self, service: Service) -> None:
        self._watched.pop(service, None)

    def close(self) -> None:
        self._watched.clear()
        for task in filter(None, (self._listener, *self._probes.values())):
            task.cancel()
        self._listener = None

    def report(self, error: ServiceLostError) -> None:
        """Fail the services that someone else has found lost."""
        for service in self._watched:
            if not set(service.members).isdisjoint(error.names):
                service.fail(error)

    async def lost(self, services: Iterable[Service]) -> list[Service]:
        """Those that give no heartbeat when asked now. Raises the error that has ended the run, if one has."""
        services = list(services)
        await self._round(services)
        await asyncio.gather(*map(self._verdict, services))
        if self._fatal:
            raise self._fatal
        return [service for service in services if service.failure]

    async def start(self, service: Service) -> None:
        """Start or restart a service and watch it. A process that is lost meanwhile is replaced like any other."""
        for attempt in count(1):
            try:
                await (service.restart() if service.started_at else service.start())
                break
            except ServiceLostError as error:
                if attempt == MAX_START_ATTEMPTS:
                    raise RunError(
                        f"{service.name} was lost in each of {attempt} starts. {str(error).rstrip('.')}. "
                        "Check its output, and its node's memory. Then continue with --load."
                    ) from error
                await self.count_restart(service.name, error)
        self.watch(service)

    async def count_restart(self, name: str, error: BaseException) -> None:
        """Raises RunError if the budget is spent. Watched services that were lost together count as one restart."""
        self.causes.append(f"{name}: {error}")
        self._restarts += not self._joins_incident(name)
        restarts = self._restarts
        if self.on_loss and isinstance(error, ServiceLostError):
            await self.on_loss(error)
        try:
            result = await asyncio.to_thread(self.on_unhealthy, name, str(error))
            if inspect.isawaitable(result):
                await result
        except Exception as failure:
            logger.warning("on_unhealthy raised %r.", failure)
        if restarts > self.max_restarts:
            raise RunError(
                f"{name} was lost, and all {self.max_restarts} restarts of --max-restarts are used. "
                f"The first cause was {self.causes[0].rstrip('.')}. Fix that, and continue with --load. "
                "A process that dies with no message has most often run out of memory."
            )
        logger.warning("Restart %d of %d, for %s: %s", restarts, self.max_restarts, name, error)

    def abort(self, error: BaseException) -> None:
        """End the run from a background task: the Controller's calls raise `error`."""
        self._fatal = self._fatal or error
        for service in self._watched:
            service.fail(error if isinstance(error, RunError) else RunError(str(error)))

    def _joins_incident(self, name: str) -> bool:
        """A replacement never joins one, so a process that keeps crashing uses the budget up."""
        service = next((service for service in self._watched if service.name == name), None)
        incident, time = self._incident, service.failed_at if service and service.failure else monotonic()
        was_running = service is not None and service.started_at < incident.time and name not in incident.names
        if joins := was_running and abs(time - incident.time) < min(self.timeout, _TOGETHER_SECONDS):
            incident.names.add(name)
        else:
            self._incident = _Incident(time, {name})
        return joins

    async def _listen(self) -> None:
        while True:
            await self._round(self.services)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _round(self, services: list[Service]) -> None:
        by_runtime: dict[Runtime, list[_Process]] = {}
        for service in services:
            if service.running and not service.failure:
                members = (_Process(service, name, service.started_at) for name in service.members)
                by_runtime.setdefault(service.runtime, []).extend(each for each in members if each not in self._probes)
        await asyncio.gather(*(self._ask_all(runtime, processes) for runtime, processes in by_runtime.items()))

    async def _ask_all(self, runtime: Runtime, processes: list[_Process]) -> None:
        began = monotonic()
        reports: list[Any] = [None] * len(processes)
        patience = min(self.timeout / 4, _ROUND_SECONDS)
        if processes and isinstance(runtime, RelayingRuntime):
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    reports = await runtime.call_each([process.name for process in processes], "heartbeat")
        # The wait may have been this process's own, so a good part of the time-out is always left.
        left = self.timeout - min(monotonic() - began, patience)
        for process, report in zip(processes, reports, strict=True):
            if isinstance(report, dict):
                self._heard(process, report)
            elif process.is_current and process not in self._probes:
                self._probes[process] = asyncio.create_task(self._probe(process, left))

    async def _probe(self, process: _Process, seconds: float) -> None:
        service, name = process.service, process.name
        try:
            async with asyncio.timeout(seconds):
                self._heard(process, await service.runtime.call(name, "heartbeat"))
            return
        except TimeoutError:
            whose = f" from {name}" if len(service.members) > 1 else ""
            cause = f"no heartbeat{whose} for {self.timeout:g} s (--heartbeat-timeout)"
        except Exception as error:
            cause = str(error)
        finally:
            del self._probes[process]
        if process.is_current:
            service.fail(ServiceLostError(cause, (name,)))

    def _heard(self, process: _Process, report: dict[str, Any]) -> None:
        if process.name == process.service.name and process.is_current:
            self.on_report(process.name, report)

    async def _verdict(self, service: Service) -> None:
        """Wait until every member has answered, or one is lost."""
        probes = [
            probe for process, probe in self._probes.items() if process.service is service and process.is_current
        ]
        if probes:
            either: list[asyncio.Task[Any]] = [*map(asyncio.create_task, (asyncio.wait(probes), service.failed()))]
            try:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_all(either)
