"""The at-scale column: roles on Ray Serve, samples on TransferQueue, weights through DCS."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

import torch

from relax_app.cluster_checks import check_authenticated, check_shared_disk
from relax_app.cluster_roles import ClusterRoles
from relax_app.config import TrainConfig
from relax_app.endpoints import TOKEN_VARIABLE, check_can_listen, check_reachable, service_token
from relax_app.engine_seats import EngineSeats, Seat
from relax_app.layering import storable
from relax_app.metrics_service import MetricsService
from relax_app.plan import Plan
from relax_core import InputError
from relax_core.cluster.bus import transfer_queue_bus
from relax_core.cluster.runtime import RayRuntime
from relax_core.cluster.session import Cluster, ray_session
from relax_core.controller import Controller
from relax_core.health import HealthMonitor
from relax_core.pipeline import Pacing
from relax_core.plugins import import_function
from relax_core.seams.runtime import Placement
from relax_core.service import RankedService, Service, together
from relax_dcs import Coordinator, DcsError
from relax_rollout.engines.api import scaling_api
from relax_rollout.engines.manager import RolloutManager

logger = logging.getLogger(__name__)


@contextmanager
def joined_cluster(plan: Plan) -> Iterator[Cluster]:
    """A cluster that is known to suit the run, before a run folder is made or changed."""
    config = plan.config
    assert plan.layout is not None
    check_can_listen(config)
    with ray_session(config.ray_address, start_timeout=config.service_start_timeout) as cluster:
        plan.layout.require(cluster.resources)
        check_reachable(config, len(cluster.nodes))
        if config.ray_address:
            check_authenticated(config, plan.layout)
            check_shared_disk(config, plan.layout)
        yield cluster


@asynccontextmanager
async def running_on(
    cluster: Cluster, plan: Plan, folder: Path, should_stop: Callable[[], bool]
) -> AsyncIterator[Controller]:
    """Start, in order: the sample bus, the DCS coordinator, the metrics service, the roles and the health monitor."""
    config, layout, token = plan.config, plan.layout, service_token(plan.config)
    assert layout is not None
    async with AsyncExitStack() as stack:
        runtime = RayRuntime(start_timeout=config.service_start_timeout)  # Serve itself starts in the background.
        bus = stack.enter_context(
            transfer_queue_bus(storage=config.bus_storage, sampler=config.bus_sampler, options=config.bus_options)
        )
        coordinator = stack.enter_context(_coordinator(config, token))
        metrics = MetricsService(folder, runtime, bus, steps_in_flight=_pacing(plan).lookahead + 1)
        health = HealthMonitor(
            timeout=config.heartbeat_timeout,
            max_restarts=config.max_restarts,
            on_report=metrics.activity.report,
            on_unhealthy=import_function(config.on_unhealthy) if config.on_unhealthy else lambda name, cause: None,
        )
        roles = ClusterRoles(
            config=storable(config),
            reward=plan.reward_function,
            needed=plan.roles,
            steps=plan.steps,
            work=plan.rank_work,
            layout=layout,
            threads={role: layout.threads(role, torch.get_num_threads(), len(cluster.nodes)) for role in layout.roles},
            runtime=runtime,
            bus=bus,
            coordinator=coordinator.address,
        )

        placements = layout.packed(cluster.nodes)
        spare = None if layout.shares_gpus or config.sglang_urls else Seat(layout.roles["rollout"].placement)
        seats = EngineSeats(roles.engine, runtime, metrics.activity.watch, spare)

        def check_capacity(engines: int) -> None:
            layout.require(cluster.resources, engines)
            seats.require(engines)

        rollout = _RolloutService("rollout", roles.rollout, runtime, Placement(), metrics.activity.watch)
        services = [rollout, *_learning_services(roles, placements, metrics)]
        controller = Controller(services, bus, should_stop, pacing=_pacing(plan), health=health)
        manager = RolloutManager(
            layout.roles["rollout"].count,
            make_service=seats.service,
            announce=partial(rollout.call, "route"),
            supervisor=health,
            current_version=lambda: controller.version,
            check_capacity=check_capacity,
        )
        rollout.after_start = manager.announce
        await stack.enter_async_context(metrics.running(controller, health))

        logger.info("Starting %s.", layout.describe())
        for service in services:
            stack.push_async_callback(service.stop)
        stack.push_async_callback(manager.stop)
        if layout.shares_gpus:
            await services[-1].start()
            seats.offer(map(Seat, layout.borrowing([await runtime.gpus(rank) for rank in services[-1].members])))
        else:
            seats.offer(starmap(Seat, zip_longest(placements["rollout"], config.sglang_urls)))
        await together([manager.start(), *(service.start() for service in services if not service.running)])
        await manager.announce()
        metrics.url = await stack.enter_async_context(
            scaling_api(manager, config.service_host, config.service_port, token)
        )
        yield await stack.enter_async_context(controller.running())


class _RolloutService(Service):
    """Its router begins knowing of no engine."""

    after_start: Callable[[], Awaitable[Any]]

    async def restart(self) -> None:
        await super().restart()
        await self.after_start()


def _learning_services(
    roles: ClusterRoles, placements: Mapping[str, list[Placement]], metrics: MetricsService
) -> Iterator[Service]:
    for name in roles.layout.roles:
        if name == "actor":
            yield RankedService(placements[name], name, roles.actor, roles.runtime, watcher=metrics.activity.watch)
        elif name != "rollout":
            yield Service(name, getattr(roles, name), roles.runtime, placements[name][0], metrics.activity.watch)


def _pacing(plan: Plan) -> Pacing:
    config = plan.config
    return Pacing(
        takes_turns=config.takes_turns,
        lookahead=0 if config.takes_turns else config.max_staleness,
        # A critic's values follow its weights, so it takes its turn, and the advantages wait for it.
        streamed=frozenset({"reference", "teacher"} | (set() if "critic" in plan.roles else {"advantages"})),
        bus_timeout=config.bus_timeout,
    )


def _coordinator(config: TrainConfig, token: str | None) -> Coordinator:
    # Gloo listens on the address that reaches the coordinator, and a private cluster has no other node.
    host = config.service_host if config.ray_address else "127.0.0.1"
    try:
        return Coordinator(host, token=token, heartbeat_timeout=config.heartbeat_timeout)
    except DcsError as error:
        raise InputError(f"service_host: {error}") from None
    except ValueError as error:
        raise InputError(f"{TOKEN_VARIABLE}: {error}") from None
