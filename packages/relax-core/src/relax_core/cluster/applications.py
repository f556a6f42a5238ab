"""Serve applications of one replica each. All use of Serve's internals is here. Calls block, except for `send`."""

import logging
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve._private.common import RequestMetadata
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_LOGGER_NAME, SERVE_NAMESPACE
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.util.placement_group import placement_group_table

from relax_core.cluster.replica import Replica
from relax_core.errors import RunError, ServiceLostError
from relax_core.seams.runtime import Placement

Result = TypeVar("Result")

START_PATIENCE = 3
"""A new process may be silent for this many heartbeat time-outs, as it imports Ray before it can answer."""

_CONTROLLER_ATTEMPTS = 20
_CPUS = 0.01
_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
_YEAR = 365 * 24 * 3600
_client: Any = _get_global_client
_client_lock = threading.Lock()
"""Serve's client is not thread-safe, even in building a config."""


def start_serve() -> None:
    """Start Serve's controller, with no HTTP proxy, unless the cluster has one."""
    logging.getLogger(SERVE_LOGGER_NAME).setLevel(logging.ERROR)
    with _client_lock:
        try:
            _retried(lambda: serve.start(proxy_location="Disabled"))
        except ValueError:  # Another job took the controller's name first.
            serve.start(proxy_location="Disabled")


def _retried(request: Callable[[], Result]) -> Result:
    """Ray restarts Serve's controller with its state, but fails the calls that were under way."""
    for _ in range(_CONTROLLER_ATTEMPTS):
        with suppress(RayActorError):
            return request()
        time.sleep(1)
    raise RunError("Ray Serve's controller keeps dying. See its log on the head node, and continue with --load.")


def ping_controller() -> None:
    if controller := find_actor(SERVE_CONTROLLER_NAME):
        ray.get(controller.check_alive.remote())


def restart_controller() -> None:
    if controller := find_actor(SERVE_CONTROLLER_NAME):
        ray.kill(controller, no_restart=False)


def is_alive(node: str | None) -> bool:
    return any(each["Alive"] and each["NodeID"] == node for each in ray.nodes())  # type: ignore[no-untyped-call]


def is_placed(application: str) -> bool:
    """Whether Ray has found the resources for its replica."""
    return any(
        application in group["name"] and group["state"] == "CREATED" for group in placement_group_table().values()
    )


def bundle(placement: Placement) -> dict[str, float]:
    wanted: dict[str, float] = {"CPU": _CPUS, "GPU": placement.gpus}
    if placement.node_resource:
        wanted[placement.node_resource] = 0.001
    return {resource: amount for resource, amount in wanted.items() if amount}


def deploy(application: str, name: str, placement: Placement) -> None:
    start_serve()
    with _client_lock:
        target = serve.RunTarget(_describe(name, placement), name=application, route_prefix=None)
        _retried(
            lambda: serve.run_many(
                [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
            )
        )


def _describe(name: str, placement: Placement) -> serve.Application:
    pin: dict[str, Any] = {}
    if placement.node:
        pin["placement_group_bundle_label_selector"] = [{"ray.io/node-id": placement.node}]
    deployment = serve.deployment(
        name=name,
        num_replicas=1,
        ray_actor_options={"num_cpus": _CPUS, "num_gpus": placement.gpus},
        placement_group_bundles=[bundle(placement)],
        max_ongoing_requests=1_000_000,
        # HealthMonitor checks health instead, because Serve would replace a replica that is only busy.
        health_check_period_s=_YEAR,
        health_check_timeout_s=_YEAR,
        graceful_shutdown_timeout_s=0,
        logging_config=_QUIET,
        **pin,
    )(Replica)
    return deployment.bind(name)


def replica_state(application: str, name: str) -> tuple[bool, str | None]:
    """Whether the replica has a process yet, and its actor's name once it takes calls."""
    try:
        details = _retried(lambda: ray.get(_client()._controller.get_deployment_details.remote(application, name)))
    except (KeyError, ValueError):  # Serve's controller has not created the deployment yet.
        return False, None
    if details.status == "DEPLOY_FAILED":
        raise ServiceLostError(f"Ray Serve could not start a process for {name}: {details.message}", (name,))
    running = [replica.actor_name for replica in details.replicas if replica.state == "RUNNING"]
    return any(replica.pid for replica in details.replicas), running[0] if running else None


def find_actor(actor: str) -> Any | None:
    """The actor of this name, or None if it is dead."""
    with suppress(ValueError):
        return ray.get_actor(actor, namespace=SERVE_NAMESPACE)
    return None


def send(actor: Any, method: str, *args: Any) -> Any:
    """Call one of `Replica`'s methods, and return Ray's reference to the result.

    A Serve handle would hold a call to a dead replica until there is another, and then send it there.
    """
    metadata = RequestMetadata(request_id="", internal_request_id="", call_method=method)
    return actor.handle_request.remote(pickle.dumps(metadata), *args)


def delete(application: str) -> None:
    """Ask Serve to delete the application. Its placement group is freed a moment later."""
    with suppress(RayServeException):
        _retried(lambda: ray.get(_client()._controller.delete_apps.remote([application])))


def delete_all(session: str) -> None:
    """Delete the session's applications, and wait until they are gone."""
    with suppress(RayServeException):  # Serve was never started.
        while ours := [name for name in _retried(serve.status).applications if name.startswith(session)]:
            for application in ours:
                delete(application)
            time.sleep(0.2)
