"""A job's roles on Ray Serve, with its samples on TransferQueue."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from relax_core.activity import Activity
from relax_core.cluster import checks
from relax_core.cluster.bus.client import TransferQueueBus
from relax_core.cluster.bus.service import bus_service
from relax_core.cluster.hangs import HangWatch
from relax_core.cluster.runtime import RayRuntime
from relax_core.cluster.session import Cluster, ray_session
from relax_core.cluster.status import StatusReporter
from relax_core.cluster.watchdog import watching_ray
from relax_core.components import ModelLoader, Worker
from relax_core.controller import Controller
from relax_core.errors import InputError
from relax_core.health import HealthMonitor
from relax_core.host import Host
from relax_core.job_config import JobConfig
from relax_core.layout import Layout
from relax_core.pipeline import Pacing
from relax_core.plugins import import_function
from relax_core.roles.role import Role, RoleContext, StageRole
from relax_core.roles.table import ACTOR, ROLLOUT
from relax_core.seams.bus import SampleBus
from relax_core.seams.engine import Engine
from relax_core.seams.runtime import Placement, Runtime
from relax_core.service import Rank, RankedService, Service, together

if TYPE_CHECKING:
    from relax_core.job import Job

logger = logging.getLogger(__name__)


class EnginePool(Protocol):
    """The driver's side of a cluster's engines. `rollout` is the service whose process holds their `router`."""

    def __init__(
        self,
        config: Any,
        rollout: Service,
        health: HealthMonitor,
        *,
        models: Callable[[], ModelLoader],
        outside_models: Callable[[], ModelLoader],
        version: Callable[[], int],
        check_capacity: Callable[[int], None],
    ) -> None: ...

    @staticmethod
    def router(runtime: Runtime, rank: Rank) -> Engine: ...

    async def start_on(self, placements: Sequence[Placement]) -> None: ...

    async def start_on_trainer(self, trainer: Service, places: Callable[[], Awaitable[list[Placement]]]) -> None:
        """Start on the trainer's GPUs, and follow it if it restarts on others. `places` gives those that it has."""

    async def announce(self) -> None:
        """Tell the router which engines there are."""

    def scaling_api(self, token: str | None) -> AbstractAsyncContextManager[str]: ...

    async def stop(self) -> None: ...


@contextmanager
def joined_cluster(config: JobConfig, save: Path, load: Path | None) -> Iterator[Cluster]:
    layout = config.layout
    assert layout is not None
    checks.check_can_listen(config)
    with (
        ray_session(config.ray_address, start_timeout=config.service_start_timeout) as cluster,
        watching_ray(config.heartbeat_timeout),
    ):
        layout.require(cluster.resources)
        checks.check_reachable(config, len(cluster.nodes))
        if config.ray_address:
            checks.check_authenticated(config, layout)
            checks.check_shared_disk(layout, save, load)
        yield cluster


def _host_factory(
    job: Job, config: JobConfig, bus: SampleBus, runtime: Runtime, open_models: Callable[[Worker], ModelLoader]
) -> Callable[..., Host]:
    """The result is pickled, and called in each process of the run, which reads the models and the data for itself."""
    assert job.engine_pool is not None
    # Taken out here, so that the job and its data are not pickled with the function.
    steps, open_task, open_router = job.steps, job.task.factory(config), job.engine_pool.router
    has_own_algorithm = not config.has_built_in_algorithm

    def open_host(worker: Worker, rank: Rank | None = None) -> Host:
        if has_own_algorithm and config.has_built_in_algorithm:
            raise InputError(
                f"Your '{config.advantage_estimator}' is registered only in the driver, so the workers would train "
                "with the built-in one. Register it in a file that --plugins names."
            )
        roles = [role for role in config.roles if _owner(role, config) == worker.role]
        worker = replace(worker, rank=rank or worker.rank)
        models, router = open_models(worker), cache(partial(open_router, runtime, worker.rank))
        context = RoleContext(config, steps, bus, runtime, models, partial(open_task, models), router)
        host = Host(worker.role, roles, context, worker.rank.index)
        if worker.role == ROLLOUT.name:
            host.parts["router"] = router()
        return host

    return open_host


def _owner(role: Role[Any], config: JobConfig) -> str:
    """The role in whose processes `role` runs."""
    with_actor = isinstance(role, StageRole) and (role.needs_trainer or not config.fully_async)
    return ACTOR.name if with_actor else role.name


@asynccontextmanager
async def running_on(
    cluster: Cluster,
    job: Job,
    config: JobConfig,
    folder: Path,
    should_stop: Callable[[], bool],
    on_status: Callable[[dict[str, Any]], None],
) -> AsyncIterator[Controller]:
    """Start the sample bus, the weight sync's coordinator, the status reporter, the roles and the engines."""
    layout, token, pacing = config.layout, checks.service_token(config), Pacing.on_cluster(config)
    assert layout is not None
    assert job.engine_pool is not None
    async with AsyncExitStack() as stack:
        # Serve itself starts in the background.
        runtime = RayRuntime(start_timeout=config.service_start_timeout, heartbeat_timeout=config.heartbeat_timeout)
        bus = TransferQueueBus(runtime)
        stack.push_async_callback(bus.disconnect)
        queue = bus_service(runtime, cluster.nodes, config.bus_storage, config.bus_options, layout.gpus())
        # Gloo listens on the address that reaches the coordinator, and a private cluster has no other node.
        host = config.service_host if config.ray_address else "127.0.0.1"
        models = stack.enter_context(job.backends.on_cluster(config, job.steps, host, token))
        activity = Activity(folder / "trace.json")
        health = HealthMonitor(
            timeout=config.heartbeat_timeout,
            max_restarts=config.max_restarts,
            on_report=activity.report,
            on_unhealthy=import_function(config.on_unhealthy) if config.on_unhealthy else lambda name, cause: None,
        )
        hangs = HangWatch(config, runtime, health, activity)
        health.on_loss = hangs.explain_loss
        factory = _host_factory(job, config, bus, runtime, models)
        placements, workers = layout.packed(cluster.nodes), _workers(layout, len(cluster.nodes))

        def service(name: str) -> Service:
            if name == ROLLOUT.name:  # Its entry in the layout is for the engines. The role itself needs no GPU.
                places = _spread(config.rollout_processes, cluster)
                return RankedService(name, partial(factory, Worker(role=name)), runtime, places, activity.watch)
            return RankedService(name, partial(factory, workers[name]), runtime, placements[name], activity.watch)

        services = {name: service(name) for name in layout.roles}
        rollout, actor = services[ROLLOUT.name], services[ACTOR.name]
        by_role = {role: services[_owner(role, config)] for role in config.roles}
        controller = Controller(by_role, bus, config, should_stop, pacing=pacing, health=health, bus_service=queue)
        queue.after_restart = partial(_reconnect, bus, list(services.values()))
        engines = None
        if layout.roles[ROLLOUT.name].count:
            engines = job.engine_pool(
                config,
                rollout,
                health,
                models=partial(models, workers[ROLLOUT.name]),
                outside_models=partial(models, Worker(role=ROLLOUT.name, threads=1)),
                version=lambda: controller.version,
                check_capacity=partial(layout.require, cluster.resources),
            )
            rollout.after_restart = engines.announce
        status = StatusReporter(controller, health, activity, runtime, bus, on_status, pacing.lookahead + 1)
        await stack.enter_async_context(status.running())

        logger.info("Starting %s.", layout.describe())
        for part in filter(None, (queue, *services.values(), engines)):
            stack.push_async_callback(part.stop)
        stack.callback(health.close)

        async def shared_places() -> list[Placement]:
            return layout.borrowing([await runtime.gpus(rank) for rank in actor.members])

        starting = []
        if engines and layout.shares_gpus:
            await health.start(actor)
            starting.append(engines.start_on_trainer(actor, shared_places))
        elif engines:
            starting.append(engines.start_on(placements[ROLLOUT.name]))
        waiting = [service for service in (queue, *services.values()) if not service.running]
        await together([*starting, *map(health.start, waiting)])
        if engines:
            await engines.announce()
            status.url = await stack.enter_async_context(engines.scaling_api(token))
        status.has_started = True
        async with controller.running(), hangs.watching():
            yield controller


def _spread(count: int, cluster: Cluster) -> list[Placement]:
    """Ray would pack processes that ask for so little onto one node."""
    return [Placement()] if count == 1 else [Placement(node=node) for node in islice(cycle(cluster.nodes), count)]


async def _reconnect(bus: TransferQueueBus, services: Sequence[Service]) -> None:
    await bus.disconnect()
    # A service that does not answer is lost too, and its new processes will connect afresh.
    await asyncio.gather(*(service.call("bus.disconnect") for service in services), return_exceptions=True)


def _workers(layout: Layout, nodes: int) -> dict[str, Worker]:
    import torch

    cores = torch.get_num_threads()
    return {
        role: Worker(role=role, has_gpu=bool(processes.gpus), threads=layout.threads(role, cores, nodes))
        for role, processes in layout.roles.items()
    }
