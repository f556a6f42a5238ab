"""Reports what a run on Ray is doing, and keeps its `trace.json` current."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from relax_core.activity import Activity
from relax_core.cluster.runtime import RayRuntime
from relax_core.controller import Controller
from relax_core.health import HealthMonitor
from relax_core.seams.bus import SampleBus
from relax_core.service import Service

_PERIOD_SECONDS = 1.0


class StatusReporter:
    def __init__(
        self,
        folder: Path,
        runtime: RayRuntime,
        bus: SampleBus,
        on_status: Callable[[dict[str, Any]], None],
        *,
        steps_in_flight: int,
    ) -> None:
        self.activity = Activity(folder / "trace.json")
        self.url: str | None = None
        """The scaling API's. It is unset until every service has started."""
        self._on_status, self._runtime, self._bus, self._steps_in_flight = on_status, runtime, bus, steps_in_flight

    @asynccontextmanager
    async def running(self, controller: Controller, health: HealthMonitor) -> AsyncIterator[None]:
        async def keep_current() -> None:
            while True:
                # A full disk or a dead bus ends the run through the Controller, with a better message.
                with suppress(OSError, RuntimeError):
                    self._report(controller, health, await self._details(controller, health))
                await asyncio.sleep(_PERIOD_SECONDS)

        task = asyncio.create_task(keep_current())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            with suppress(OSError):  # An error here would hide why the run ended.
                self._report(controller, health, {"state": "ended"})

    def _report(self, controller: Controller, health: HealthMonitor, details: dict[str, Any]) -> None:
        self._on_status({"time": time.time(), "version": controller.version, "restarts": health.causes} | details)
        self.activity.flush()

    async def _details(self, controller: Controller, health: HealthMonitor) -> dict[str, Any]:
        steps = range(controller.version + 1, controller.version + 1 + self._steps_in_flight)
        return {
            "state": "running" if self.url else "starting",
            "url": self.url,
            "bus": {step: await self._bus.count(step) for step in steps},
            "services": {service.name: await self._service(service) for service in health.services},
        }

    async def _service(self, service: Service) -> dict[str, Any]:
        if service.failure or not service.running:
            return {"state": "restarting", "pids": [], "doing": []}
        pids = [await self._runtime.pid(member) for member in service.members]
        report = self.activity.reports.get(service.name, {})
        return {"state": "up", "pids": pids, "doing": self.activity.doing(service.name), **report}
