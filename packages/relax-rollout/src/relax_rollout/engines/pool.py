"""A cluster's engines: where each one runs, and the manager and router over them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap, zip_longest

from relax_core import (
    HealthMonitor,
    InputError,
    JobConfig,
    ModelLoader,
    Placement,
    Rank,
    Runtime,
    Service,
    ServiceLostError,
    client,
    shown_url,
)
from relax_rollout.engines.api import scaling_api
from relax_rollout.engines.manager import RolloutManager
from relax_rollout.engines.router import Router
from relax_rollout.engines.served import ServedEngine

_TRAINER_POLL_SECONDS = 0.5


@dataclass(eq=False)
class _EngineSlot:
    """The GPUs, or the running server, of one engine. Its replacement takes them over."""

    placement: Placement
    url: str | None = None


class EnginePool(RolloutManager):
    """Implements the `EnginePool` of `relax_core.Job`. `outside_models` is for a process that has no GPU."""

    def __init__(
        self,
        config: JobConfig,
        rollout: Service,
        health: HealthMonitor,
        *,
        models: Callable[[], ModelLoader],
        outside_models: Callable[[], ModelLoader],
        version: Callable[[], int],
        check_capacity: Callable[[int], None],
    ) -> None:
        layout = config.layout
        assert layout is not None
        self._config, self._rollout, self._models, self._check_cluster = config, rollout, models, check_capacity
        self._outside_models = outside_models
        engines = layout.roles["rollout"]
        # An engine can be added anywhere, unless it needs one of the trainer's GPUs or a server of the user's.
        self._spare = None if layout.shares_gpus or config.engine_urls else _EngineSlot(engines.placement)
        self._places: list[_EngineSlot] = []
        self._free: list[_EngineSlot] = []
        self._trainer: Service | None = None
        """Is set if the engines run on its GPUs."""
        super().__init__(
            engines.count,
            make_service=self._service,
            make_outside_service=self._outside_service,
            announce=client(Router, rollout.call, "router").route,
            health=health,
            current_version=version,
            check_capacity=self._check_slots,
        )

    @staticmethod
    def router(runtime: Runtime, rank: Rank) -> Router:
        return Router(runtime.call, rank.index, rank.count)

    async def start_on(self, placements: Sequence[Placement]) -> None:
        self._places = list(starmap(_EngineSlot, zip_longest(placements, self._config.engine_urls)))
        self._free = list(self._places)
        await self.start()

    async def start_on_trainer(self, trainer: Service, places: Callable[[], Awaitable[list[Placement]]]) -> None:
        async def follow() -> None:
            held = await places()
            unused = [place for place in held if all(slot.placement != place for slot in self._places)]
            for slot in [slot for slot in self._places if slot.placement not in held]:
                if unused:
                    slot.placement = unused.pop(0)
            for service in (slot.service for slot in self._slots):
                if service.running and service.placements[0].borrowed_gpus and service.placements[0] not in held:
                    service.fail(ServiceLostError("The trainer has moved off its GPUs", (service.name,)))
            self._followed = trainer.started_at

        self._trainer, self._followed, trainer.after_restart = trainer, trainer.started_at, follow
        await self.start_on(await places())

    def scaling_api(self, token: str | None) -> AbstractAsyncContextManager[str]:
        return scaling_api(self, self._config.service_host, self._config.service_port, token)

    def _check_slots(self, engines: int) -> None:
        self._check_cluster(engines)
        if self._spare is None and engines > (capacity := len(self._places)):
            raise InputError(f"The run's shared GPUs or given servers hold {capacity} engines, not {engines}.")

    def _service(self, name: str) -> Service:
        slot = self._free.pop(0) if self._free else self._spare
        assert slot is not None
        factory = partial(_served_engine, self._models, name, slot.url)
        service = _EngineService(name, factory, self._rollout.runtime, [slot.placement], self._rollout.watcher)
        service.release = partial(self._free.append, slot)
        service.place, service.health = partial(self._placement, slot), self._health
        return service

    def _outside_service(self, name: str, url: str) -> Service:
        if not self._config.takes_outside_engines:
            raise InputError("engine_urls: servers can join only a run that has --rollout-backend sglang.")
        if url in (own.rstrip("/") for own in self._config.engine_urls):
            raise InputError(f"engine_urls: {shown_url(url)} is one of the servers that the run began with.")
        factory = partial(_served_engine, self._outside_models, name, url)
        return Service(name, factory, self._rollout.runtime, watcher=self._rollout.watcher)

    async def _placement(self, slot: _EngineSlot) -> Placement:
        """An engine that went down with one of the trainer's nodes waits to see where the trainer comes back."""
        while (trainer := self._trainer) and self._running:
            with suppress(ServiceLostError):
                await trainer.call("heartbeat")
                if self._followed == trainer.started_at:
                    break
            await asyncio.sleep(_TRAINER_POLL_SECONDS)
        return slot.placement


def _served_engine(open_models: Callable[[], ModelLoader], name: str, url: str | None) -> ServedEngine:
    models = open_models()
    # A server that was already running may hold any weights.
    served = ServedEngine(models.policy_engine(url), has_weights=not url, check=models.check, on_close=models.close)
    models.subscribe(name, served)
    return served


class _EngineService(Service):
    """It is started once, and releases its slot when it stops."""

    place: Callable[[], Awaitable[Placement]]
    health: HealthMonitor
    release: Callable[[], None] | None = None

    async def start(self) -> None:
        self.placements = [await self.place()]
        await super().start()
        if self.placements[0].borrowed_gpus:
            self.health.watch(self)
            # It may be the trainer's turn on these GPUs. The router wakes the engine when it is not.
            await client(ServedEngine, self.call).sleep()

    async def stop(self) -> None:
        try:
            await super().stop()
        finally:
            release, self.release = self.release, None
            if release:
                release()
