"""A cluster's engines: where each one runs, and the manager and router over them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from itertools import starmap, zip_longest

from relax_core import HealthMonitor, InputError, JobConfig, ModelLoader, Placement, Rank, Runtime, Service, client
from relax_rollout.engines.api import scaling_api
from relax_rollout.engines.manager import RolloutManager
from relax_rollout.engines.router import Router
from relax_rollout.engines.served import ServedEngine


@dataclass(frozen=True)
class _EngineSlot:
    """The GPUs, or the running server, of one engine. Its replacement takes them over."""

    placement: Placement
    url: str | None = None


class EnginePool(RolloutManager):
    """Implements the `EnginePool` of `relax_core.Job`."""

    def __init__(
        self,
        config: JobConfig,
        rollout: Service,
        health: HealthMonitor,
        *,
        models: Callable[[], ModelLoader],
        version: Callable[[], int],
        check_capacity: Callable[[int], None],
    ) -> None:
        layout = config.layout
        assert layout is not None
        self._config, self._rollout, self._models, self._check_cluster = config, rollout, models, check_capacity
        engines = layout.roles["rollout"]
        # An engine can be added anywhere, unless it needs one of the trainer's GPUs or a server of the user's.
        self._spare = None if layout.shares_gpus or config.engine_urls else _EngineSlot(engines.placement)
        self._free: list[_EngineSlot] = []
        self._capacity = 0
        super().__init__(
            engines.count,
            make_service=self._service,
            announce=client(Router, rollout.call, "router").route,
            health=health,
            current_version=version,
            check_capacity=self._check_slots,
        )

    @staticmethod
    def router(runtime: Runtime, rank: Rank) -> Router:
        return Router(runtime.call, rank.index, rank.count)

    async def start_on(self, placements: Sequence[Placement]) -> None:
        self._free = list(starmap(_EngineSlot, zip_longest(placements, self._config.engine_urls)))
        self._capacity = len(self._free)
        await self.start()

    def scaling_api(self, token: str | None) -> AbstractAsyncContextManager[str]:
        return scaling_api(self, self._config.service_host, self._config.service_port, token)

    def _check_slots(self, engines: int) -> None:
        self._check_cluster(engines)
        if self._spare is None and engines > self._capacity:
            raise InputError(f"The run's shared GPUs or given servers hold {self._capacity} engines, not {engines}.")

    def _service(self, name: str) -> Service:
        slot = self._free.pop(0) if self._free else self._spare
        assert slot is not None
        factory = partial(_served_engine, self._models, name, slot.url)
        service = _EngineService(name, factory, self._rollout.runtime, [slot.placement], self._rollout.watcher)
        service.release = partial(self._free.append, slot)
        return service


def _served_engine(open_models: Callable[[], ModelLoader], name: str, url: str | None) -> ServedEngine:
    models = open_models()
    served = ServedEngine(models.policy_engine(url), check=models.check, on_close=models.close)
    models.subscribe(name, served)
    return served


class _EngineService(Service):
    """It is started once, and releases its slot when it stops."""

    release: Callable[[], None] | None = None

    async def start(self) -> None:
        await super().start()
        if self.placements[0].borrowed_gpus:
            # It may be the trainer's turn on these GPUs. The router wakes the engine when it is not.
            await client(ServedEngine, self.call).sleep()

    async def stop(self) -> None:
        try:
            await super().stop()
        finally:
            release, self.release = self.release, None
            if release:
                release()
