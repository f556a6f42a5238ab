"""One role's life cycle."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relax_core.seams.runtime import Placement, Runtime


@dataclass(frozen=True)
class Service:
    """Places, starts, restarts and stops the role that `factory` builds."""

    name: str
    factory: Callable[[], object]
    runtime: Runtime
    placement: Placement = field(default_factory=Placement)

    async def start(self) -> None:
        await self.runtime.start(self.name, self.factory, self.placement)

    async def call(self, method: str, *args: Any) -> Any:
        return await self.runtime.call(self.name, method, *args)

    async def stop(self) -> None:
        await self.runtime.stop(self.name)

    async def restart(self) -> None:
        await self.stop()
        await self.start()
