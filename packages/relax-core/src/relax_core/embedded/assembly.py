"""Every role of a job in this process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from relax_core.controller import Controller
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.roles.role import Role, RoleContext
from relax_core.seams.engine import Engine
from relax_core.service import Service

if TYPE_CHECKING:
    from relax_core.job import Job


def embedded_controller(job: Job, should_stop: Callable[[], bool]) -> Controller:
    bus, runtime, models = MemoryBus(), EmbeddedRuntime(), job.backends.in_process(job.steps)

    def open_engine() -> Engine:
        models.subscribe("rollout", engine := models.policy_engine())
        return engine

    context = RoleContext(
        config=job.config,
        steps=job.steps,
        bus=bus,
        runtime=runtime,
        models=models,
        task=lambda: job.task,
        engine=open_engine,
    )
    services: dict[Role[Any], Service] = {
        role: Service(role.name, partial(role.build, context), runtime) for role in job.config.roles
    }
    return Controller(services, bus, should_stop)
