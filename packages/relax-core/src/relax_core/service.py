"""The life cycle of a role's processes."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from relax_core.errors import RunError, ServiceLostError
from relax_core.seams.runtime import Placement, RelayingRuntime, Runtime

Watcher = Callable[[str, str, tuple[Any, ...]], AbstractContextManager[None]]
"""Entered around each call, with the service's name, the method's and its arguments."""

_PEER_LOSS_SECONDS = 1.0


@dataclass(eq=False)
class Service:
    """Places, starts, restarts and stops the role that `factory` builds, with a process for each placement."""

    name: str
    factory: Callable[..., object]
    runtime: Runtime
    placements: Sequence[Placement] = (Placement(),)
    watcher: Watcher = lambda *_: nullcontext()

    def __post_init__(self) -> None:
        self.members = [self.name, *(f"{self.name}-{index}" for index in range(1, len(self.placements)))]
        """The names of its processes in the runtime."""
        self.running = False
        self.started_at = self.failed_at = 0.0
        """When it last did, on the monotonic clock."""
        self.after_restart: Callable[[], Awaitable[None]] | None = None
        self._failure: asyncio.Future[RunError] | None = None

    @property
    def failure(self) -> RunError | None:
        """Why it cannot be called, until it is started again."""
        return self._failure.result() if self._failure and self._failure.done() else None

    async def start(self) -> None:
        try:
            await self._start_members()
        except BaseException:
            await self.stop()
            raise
        self._failure, self.running = asyncio.get_running_loop().create_future(), True
        self.started_at = monotonic()

    async def call(self, method: str, *args: Any) -> Any:
        """Call every member, and return the first one's result. `Role.client` and `client` give it types."""
        return (await self.call_all(method, *args))[0]

    async def call_all(self, method: str, *args: Any) -> list[Any]:
        """Every member's result. An error or a cancellation cancels the method on all of them."""
        if not self.running or self._failure is None:
            raise ServiceLostError(f"{self.name} is not running", tuple(self.members))
        failure = self._failure
        if failure.done():
            raise failure.result()
        calls = asyncio.create_task(self._call_members(method, args))
        try:
            with self.watcher(self.name, method, args):
                either: list[asyncio.Future[Any]] = [calls, failure]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not calls.done():
                raise failure.result()
            return calls.result()
        finally:
            await cancel_all([calls])

    def fail(self, error: RunError) -> None:
        """Make the calls under way, and later ones, raise `error`. A frozen process would never answer them."""
        if self._failure and not self._failure.done():
            self._failure.set_result(error)
            self.failed_at = monotonic()

    async def failed(self) -> RunError:
        """Wait until the processes that are running now fail."""
        assert self._failure is not None
        return await asyncio.shield(self._failure)

    async def stop(self) -> None:
        self.running = False
        await asyncio.gather(*map(self.runtime.stop, self.members))

    async def restart(self) -> None:
        await self.stop()
        await self.start()
        if self.after_restart:
            await self.after_restart()

    def _factories(self) -> list[Callable[[], object]]:
        return [self.factory] * len(self.members)

    async def _start_members(self) -> None:
        members = zip(self.members, self._factories(), self.placements, strict=True)
        starts = [asyncio.create_task(self.runtime.start(*member)) for member in members]
        try:
            await asyncio.gather(*starts)
        except Exception as error:
            # A rank whose peer has died may raise anything, and may do so first.
            await asyncio.wait(starts, timeout=0 if isinstance(error, ServiceLostError) else _PEER_LOSS_SECONDS)
            errors = (start.exception() for start in starts if start.done() and not start.cancelled())
            if lost := next((each for each in errors if isinstance(each, ServiceLostError)), None):
                raise lost from None
            raise
        finally:
            await cancel_all(starts)

    async def _call_members(self, method: str, args: tuple[Any, ...]) -> list[Any]:
        if len(self.members) > 1 and isinstance(self.runtime, RelayingRuntime):
            return await self.runtime.call_all(self.members, method, *args)
        return await together(self.runtime.call(name, method, *args) for name in self.members)


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    group: str
    """The name of their process group, which is new after each restart."""


class RankedService(Service):
    """A role that runs in lockstep on several processes. `factory` takes a `Rank`."""

    def _factories(self) -> list[Callable[[], object]]:
        count, group = len(self.members), f"{self.name}-{uuid.uuid4().hex[:8]}"
        return [partial(self.factory, Rank(index, count, group)) for index in range(count)]


async def together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """The first failure ends the rest, which may be waiting for the member that failed."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        if not task.cancelling():  # A second cancellation would cut its cleaning up short.
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
