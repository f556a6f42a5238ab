"""The steps in one engine's life, as the manager takes them."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from relax_core import HealthMonitor, RunError, Service, client
from relax_rollout.engines.scaling import ScaleState
from relax_rollout.engines.served import ServedEngine

_VERSION_POLL_SECONDS = 0.5


class Slot:
    """The place of an engine and, in turn, of its replacements. `keeper` is the task that replaces them."""

    def __init__(self, service: Service, health: HealthMonitor, url: str | None = None) -> None:
        self.service = service
        self.url = url
        """Is set for an outside engine, which is never replaced."""
        self.state = ScaleState.CREATING
        self.keeper: asyncio.Task[None] | None = None
        self._health = health

    @property
    def engine(self) -> ServedEngine:
        return client(ServedEngine, self.service.call)

    async def create(self) -> None:
        await self.service.start()
        self._health.watch(self.service)
        self.state = ScaleState.HEALTH_CHECKING

    async def await_weights(self, current_version: Callable[[], int], timeout: float) -> None:
        self.state = ScaleState.WEIGHT_SYNCING
        if not current_version():
            # Version 0 may never be published, so a server without weights may have to sit out the whole first step.
            await self.engine.wait_for(0)
        try:
            async with asyncio.timeout(timeout):
                while self.state is not ScaleState.READY:
                    await self._await_version(version := current_version(), current_version)
        except TimeoutError:
            raise RunError(
                f"{self.service.name} did not get the weights of version {version} in {timeout:g} s. "
                "Check that the trainer is running, and that the engine's node can reach it."
            ) from None

    async def drain(self, timeout: float) -> None:
        with suppress(TimeoutError, RunError):
            async with asyncio.timeout(timeout):
                await self.engine.wait_idle()

    async def discard(self) -> None:
        self._health.forget(self.service)
        await self.service.stop()

    async def _await_version(self, version: int, current_version: Callable[[], int]) -> None:
        """Gives up if the trainer goes back to a checkpoint, as that version may then be far off."""
        waiting = asyncio.create_task(self.engine.wait_for(version))
        try:
            while not waiting.done():
                if current_version() < version:
                    return
                await asyncio.wait([waiting], timeout=_VERSION_POLL_SECONDS)
            waiting.result()
            self.state = ScaleState.READY
        finally:
            await cancel_all([waiting])


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel each task once, as a second time would cut its cleaning up short, and wait for them."""
    tasks = list(tasks)
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    await asyncio.shield(asyncio.gather(*tasks, return_exceptions=True))
