"""Reports what a run on Ray is doing, and keeps its `trace.json` current."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from relax_core.activity import Activity
from relax_core.cluster.bus.process import BUS
from relax_core.cluster.runtime import RayRuntime
from relax_core.controller import Controller
from relax_core.health import HealthMonitor
from relax_core.seams.bus import SampleBus
from relax_core.service import Service, cancel_all

_PERIOD_SECONDS = 1.0


@dataclass
class StatusReporter:
    controller: Controller
    health: HealthMonitor
    activity: Activity
    runtime: RayRuntime
    bus: SampleBus
    on_status: Callable[[dict[str, Any]], None]
    steps_in_flight: int
    has_started: bool = False
    url: str | None = None
    """The scaling API's, in a run that has engines."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_current())
        try:
            yield
        finally:
            await cancel_all([task])
            with suppress(OSError):  # An error here would hide why the run ended.
                self._report({"state": "ended"})

    async def _keep_current(self) -> None:
        while True:
            # A full disk or a dead bus ends the run through the Controller, with a better message.
            with suppress(OSError, RuntimeError):
                self._report(await self._details())
            await asyncio.sleep(_PERIOD_SECONDS)

    def _report(self, details: dict[str, Any]) -> None:
        common = {"time": time.time(), "version": self.controller.version, "restarts": self.health.causes}
        self.on_status(common | details)
        self.activity.flush()

    async def _details(self) -> dict[str, Any]:
        first = self.controller.version + 1
        if depths := await self._groups_on_bus(range(first, first + self.steps_in_flight)):
            self.activity.report("groups on the bus", {"depths": depths})  # A new group is progress too.
        return {
            "state": "running" if self.has_started else "starting",
            "url": self.url,
            "bus": depths,
            "services": {service.name: await self._service(service) for service in self.health.services},
        }

    async def _groups_on_bus(self, steps: range) -> dict[int, int]:
        """Empty while the bus is starting or lost. A count may then hang, fail, or be cancelled by a reconnection."""
        if not self.has_started or any(service.failure for service in self.health.services if service.name == BUS):
            return {}
        counts = {step: asyncio.create_task(self.bus.count(step)) for step in steps}
        try:
            done, _ = await asyncio.wait(counts.values(), timeout=_PERIOD_SECONDS)
        finally:
            for count in counts.values():
                count.cancel()
        answered = {count for count in done if not (count.cancelled() or count.exception())}
        return {step: count.result() for step, count in counts.items()} if len(answered) == len(counts) else {}

    async def _service(self, service: Service) -> dict[str, Any]:
        if service.failure or not service.running:
            return {"state": "restarting", "pids": [], "doing": []}
        pids = [await self.runtime.pid(member) for member in service.members]
        report = self.activity.reports.get(service.name, {})
        return {"state": "up", "pids": pids, "doing": self.activity.doing(service.name), **report}
