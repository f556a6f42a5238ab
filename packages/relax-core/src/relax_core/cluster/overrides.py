"""Changes to Ray's behaviour that it has no option for. They touch its internals, so its version range is narrow."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ray._private import node, ray_constants, services, utils, worker
from ray._private.ray_logging import global_worker_stdstream_dispatcher


@contextmanager
def driver_overrides(session: str) -> Iterator[None]:
    """For as long as the driver is connected to any cluster."""
    with (
        _showing_role_output(session),
        # Under `uv run`, Ray would upload the project and build an environment for each worker.
        _replaced(ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        # Ray logs the command line and shows it on the dashboard, and it may hold a secret.
        _replaced(utils, get_entrypoint_name=lambda: Path(sys.argv[0]).name),
        # Ray would print every worker's output, and the roles' a second time.
        _replaced(worker, _worker_logs_enabled=False),
        # Ray attributes a replica's logs to whichever job first started Serve on the cluster.
        _replaced(worker.global_worker, _filter_logs_by_job=False),
    ):
        yield


@contextmanager
def private_node_overrides() -> Iterator[None]:
    """For as long as the driver has a private cluster."""
    with (
        # This gives the node a loopback address. Ray reads the matching variable only when it is imported.
        _replaced(ray_constants, ENABLE_RAY_CLUSTER=False),
        # SIGHUP or SIGTERM often goes to the driver's whole process group, and saving needs the cluster alive.
        _replaced(services, ConsolePopen=partial(services.ConsolePopen, start_new_session=True)),
        # One node needs no autoscaler, and without a dashboard the API server only collects usage statistics.
        _replaced(node.Node, start_monitor=lambda self: None, start_api_server=lambda self, **options: None),
    ):
        yield


@contextmanager
def environment_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set these for the block, and afterwards restore only these."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    with ExitStack() as restore:
        for name, value in attributes.items():
            restore.callback(setattr, owner, name, getattr(owner, name))  # Raises if Ray has renamed it.
            setattr(owner, name, value)
        yield


@contextmanager
def _showing_role_output(session: str) -> Iterator[None]:
    """Forward what this session's roles write to the driver's terminal, under their names."""
    dispatcher: Any = global_worker_stdstream_dispatcher
    dispatcher.add_handler(session, partial(_forward, session))
    try:
        yield
    finally:
        dispatcher.remove_handler(session)


def _forward(session: str, batch: dict[str, Any]) -> None:
    actor = batch.get("actor_name") or ""
    if actor.startswith(f"ServeReplica:{session}"):
        stream, role = sys.stderr if batch["is_err"] else sys.stdout, actor.rpartition(":")[2]
        with suppress(OSError, ValueError, AttributeError):  # The stream is closed or missing.
            stream.write("".join(f"[{role}] {line}\n" for line in batch["lines"]))
            stream.flush()
