"""Keeps the wanted number of engines running, and tells the router which they are."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from relax_core import HealthMonitor, InputError, NoRoomError, RunError, Service, ServiceLostError, shown_url, together
from relax_rollout.engines.router import Membership
from relax_rollout.engines.scaling import Direction, ScaleRequest, ScaleState, ScalingConflictError
from relax_rollout.engines.slot import Slot, cancel_all

logger = logging.getLogger(__name__)

_MAX_REMEMBERED_REQUESTS = 1000


class RolloutManager:
    """`make_service(name)` gives an unstarted `ServedEngine`, and `announce` delivers to `Router.route`.

    `make_outside_service(name, url)` gives one for a server that is already running.
    `check_capacity(count)` raises InputError if the cluster cannot hold that many engines. Time-outs are in seconds.
    """

    def __init__(
        self,
        count: int,
        *,
        make_service: Callable[[str], Service],
        announce: Callable[[Membership], Awaitable[None]],
        health: HealthMonitor,
        current_version: Callable[[], int],
        make_outside_service: Callable[[str, str], Service] | None = None,
        check_capacity: Callable[[int], None] = lambda _: None,
        sync_timeout: float = 300,
        drain_timeout: float = 30,
    ) -> None:
        self._count = _at_least_one(count)
        self._make_service, self._deliver, self._health = make_service, announce, health
        self._make_outside_service = make_outside_service
        self._current_version, self._check_capacity = current_version, check_capacity
        self._sync_timeout, self._drain_timeout = sync_timeout, drain_timeout
        self._names = map("engine-{}".format, itertools.count())
        self._serials = itertools.count()
        self._slots: list[Slot] = []
        self._lost: list[str] = []
        self.requests: dict[str, ScaleRequest] = {}
        self._latest: ScaleRequest | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = False

    async def start(self) -> None:
        """Return once the engines are up. Each is announced when it has the weights, which may be published later."""
        try:
            self._slots = [Slot(self._new_service(), self._health) for _ in range(self._count)]
            await together(map(self._create_first, self._slots))
        except BaseException:
            await self.stop()
            raise
        self._running = True
        for slot in self._slots:
            slot.keeper = self._spawn(self._keep(slot))

    async def stop(self) -> None:
        self._running = False
        await cancel_all(self._tasks)
        if self._latest and not self._latest.done.is_set():
            self._latest.end(ScaleState.CANCELLED, "The run ended.")
        await self._remove(list(self._slots))

    async def announce(self) -> None:
        """Tell the router how things stand. If it is down, call this again once it is back."""
        serving, draining = (
            tuple(slot.service.name for slot in self._slots if slot.state is state)
            for state in (ScaleState.ACTIVE, ScaleState.DRAINING)
        )
        with suppress(ServiceLostError):
            await self._deliver(Membership(next(self._serials), serving, draining, tuple(self._lost)))

    def engines(self) -> list[dict[str, str]]:
        return [
            {"name": slot.service.name, "status": slot.state.value}
            | ({"url": shown_url(slot.url)} if slot.url else {})
            for slot in self._slots
        ]

    def cancel(self, request: ScaleRequest) -> None:
        """Begin to roll a scale-out back."""
        if request is self._latest and self._preparing and not self._preparing.done():
            if not self._preparing.cancelling():
                self._preparing.cancel()
        elif request.state is not ScaleState.CANCELLED:
            raise ScalingConflictError(f"Request {request.id} is {request.state}, and can no longer be cancelled.")

    def scale(self, direction: Direction, target: int | tuple[str, ...]) -> ScaleRequest:
        """Begin to grow or shrink to `target` engines of the run's own, or to add or remove outside ones by URL.

        Either all the new ones join or none does.
        """
        if isinstance(target, int):
            _at_least_one(target)
        if not self._running:
            raise ScalingConflictError("The engines are not running.")
        if (latest := self._latest) and not latest.done.is_set():
            if (latest.direction, latest.target) == (direction, target):
                return latest
            raise ScalingConflictError(f"Request {latest.id} is still {latest.state}. Wait for it to end.")
        request = ScaleRequest(direction, target)
        if direction == "scale_out" and (slots := self._joining(target)):
            self._slots += slots
            self._preparing = asyncio.create_task(self._prepare(request, slots))
            self._tasks.add(self._preparing)
            self._preparing.add_done_callback(self._tasks.discard)
            self._spawn(self._grow(request, slots, self._preparing))
        elif direction == "scale_in" and (slots := self._leaving(target)):
            self._spawn(self._shrink(request, slots))
        else:
            request.end(ScaleState.NOOP)
        self._latest = self.requests[request.id] = request
        if len(self.requests) > _MAX_REMEMBERED_REQUESTS:
            del self.requests[next(iter(self.requests))]
        return request

    def _joining(self, target: int | tuple[str, ...]) -> list[Slot]:
        if isinstance(target, int):
            if (missing := target - sum(not slot.url for slot in self._slots)) > 0:
                self._check_capacity(target)
            return [Slot(self._new_service(), self._health) for _ in range(missing)]
        if not (make := self._make_outside_service):
            raise InputError("engine_urls: this run takes no outside engines.")
        present = {slot.url for slot in self._slots}
        return [Slot(make(next(self._names), url), self._health, url) for url in target if url not in present]

    def _leaving(self, target: int | tuple[str, ...]) -> list[Slot]:
        if not isinstance(target, int):
            return [slot for slot in self._slots if slot.url in target]
        # Those that are not serving go first, then the last added.
        own = [slot for slot in self._slots if not slot.url]
        return sorted(own, key=lambda slot: slot.state is not ScaleState.ACTIVE)[target:]

    async def _create_first(self, slot: Slot) -> None:
        """Only a lost process is worth another try. Any other failure would come again."""
        while True:
            try:
                return await slot.create()
            except ServiceLostError as error:
                await self._replace(slot, error)

    async def _prepare(self, request: ScaleRequest, slots: list[Slot]) -> None:
        request.engines = [slot.service.name for slot in slots]
        request.state = ScaleState.CREATING
        await together(map(Slot.create, slots))
        request.state = ScaleState.HEALTH_CHECKING
        await together(slot.engine.heartbeat() for slot in slots)
        request.state = ScaleState.WEIGHT_SYNCING
        await together(map(self._await_weights, slots))
        request.state = ScaleState.READY

    async def _grow(self, request: ScaleRequest, slots: list[Slot], preparing: asyncio.Task[None]) -> None:
        # Only `preparing` is ever cancelled by a user, so a rollback is not cut short.
        await asyncio.wait([preparing])
        if preparing.cancelled():
            await self._remove(slots)
            request.end(ScaleState.CANCELLED)
        elif error := preparing.exception():
            logger.warning("Adding %s failed, and is rolled back: %s", ", ".join(request.engines), error)
            await self._remove(slots)
            request.end(ScaleState.FAILED, str(error) or repr(error))
        else:
            for slot in slots:
                slot.state, slot.keeper = ScaleState.ACTIVE, self._spawn(self._keep(slot))
            await self.announce()
            request.end(ScaleState.ACTIVE)

    async def _shrink(self, request: ScaleRequest, slots: list[Slot]) -> None:
        request.state, request.engines = ScaleState.DRAINING, [slot.service.name for slot in slots]
        serving = [slot for slot in slots if slot.state is ScaleState.ACTIVE]
        await cancel_all(slot.keeper for slot in slots if slot.keeper)
        for slot in serving:
            slot.state = ScaleState.DRAINING
        await self.announce()
        await together(slot.drain(self._drain_timeout) for slot in serving)
        request.state = ScaleState.REMOVING
        for slot in slots:
            slot.state = ScaleState.REMOVING
        # The router takes back what is left before the engines stop, so that nothing is aborted or blamed.
        await self.announce()
        await self._remove(slots)
        request.end(ScaleState.COMPLETED)

    async def _keep(self, slot: Slot) -> None:
        while True:
            error = await self._serve(slot)
            if error is slot.service.failure and not isinstance(error, ServiceLostError):
                raise error  # The run is ending, and a replacement would only delay that.
            name, slot.state = slot.service.name, ScaleState.FAILED
            self._lost.append(name)
            await self.announce()
            if slot.url:
                logger.warning("%s, the server at %s, is dropped: %s", name, shown_url(slot.url), error)
                return await self._remove([slot])
            await self._replace(slot, error)

    async def _replace(self, slot: Slot, error: RunError) -> None:
        if isinstance(error, NoRoomError) and any(other.state is ScaleState.ACTIVE for other in self._slots):
            logger.warning("The run goes on with fewer engines until the cluster has room: %s", error)
        else:
            await self._health.count_restart(slot.service.name, error)
        await slot.discard()
        slot.service, slot.state = self._new_service(), ScaleState.CREATING

    async def _serve(self, slot: Slot) -> RunError:
        """Bring the slot's engine into service, from wherever it has got to, and return what ends it."""
        if slot.state is not ScaleState.ACTIVE:
            try:
                if slot.state is ScaleState.CREATING:
                    await slot.create()
                await self._await_weights(slot)
            except RunError as error:
                return error
            slot.state = ScaleState.ACTIVE
            await self.announce()
        return await slot.service.failed()

    def _new_service(self) -> Service:
        return self._make_service(next(self._names))

    async def _await_weights(self, slot: Slot) -> None:
        await slot.await_weights(self._current_version, self._sync_timeout)

    async def _remove(self, slots: list[Slot]) -> None:
        outcomes = await asyncio.gather(*map(Slot.discard, slots), return_exceptions=True)
        for slot, error in zip(slots, outcomes, strict=True):
            if error:
                logger.warning("%s did not stop cleanly: %s", slot.service.name, error)
        self._slots = [slot for slot in self._slots if slot not in slots]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def report(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._health.abort(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(report)
        return task


def _at_least_one(count: int) -> int:
    if count < 1:
        raise InputError(f"A run needs at least 1 engine, not {count}.")
    return count
