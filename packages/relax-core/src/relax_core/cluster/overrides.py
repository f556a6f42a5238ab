"""Changes to Ray's behaviour that it has no option for. They touch its internals, so its version range is narrow."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ray._private import node, ray_constants, services, utils, worker


@contextmanager
def driver_overrides() -> Iterator[None]:
    """For as long as the driver is connected to any cluster."""
    with (
        # Under `uv run`, Ray would upload the project and build an environment for each worker.
        _replaced(ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        # Ray logs the command line and shows it on the dashboard, and it may hold a secret.
        _replaced(utils, get_entrypoint_name=lambda: Path(sys.argv[0]).name),
        # `output.py` prints the roles' logs instead of Ray.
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
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}  # Raises if Ray has renamed one.
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
