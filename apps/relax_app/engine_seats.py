"""Which GPUs, or which running server, each engine gets. A replacement takes over what the lost one had."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from relax_core import InputError
from relax_core.seams.runtime import Placement, Runtime
from relax_core.service import Service, Watcher


@dataclass(frozen=True)
class Seat:
    placement: Placement
    url: str | None = None


class EngineSeats:
    """`build(name, url)` makes an engine. Those beyond the offered seats get `spare`, if there is one."""

    def __init__(
        self, build: Callable[[str, str | None], object], runtime: Runtime, watcher: Watcher, spare: Seat | None
    ) -> None:
        self._build, self._runtime, self._watcher, self._spare = build, runtime, watcher, spare
        self._free: list[Seat] = []
        self._offered = 0

    def offer(self, seats: Iterable[Seat]) -> None:
        self._free = list(seats)
        self._offered = len(self._free)

    def require(self, engines: int) -> None:
        if self._spare is None and engines > self._offered:
            raise InputError(f"The run's shared GPUs or given servers hold {self._offered} engines, not {engines}.")

    def service(self, name: str) -> Service:
        seat = self._free.pop(0) if self._free else self._spare
        assert seat is not None
        factory, leave = partial(self._build, name, seat.url), partial(self._free.append, seat)
        return _SeatedService(leave, name, factory, self._runtime, seat.placement, self._watcher)


class _SeatedService(Service):
    """It is started once."""

    def __init__(self, leave: Callable[[], None], *args: Any) -> None:
        super().__init__(*args)
        self._leave: Callable[[], None] | None = leave

    async def start(self) -> None:
        await super().start()
        if self._placements[0].borrowed_gpus:
            await self.call("sleep")  # It may be the trainer's turn. The router wakes it when it is not.

    async def stop(self) -> None:
        try:
            await super().stop()
        finally:
            leave, self._leave = self._leave, None
            if leave:
                leave()
