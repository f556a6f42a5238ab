"""Who may reach a run's listeners: the DCS coordinator, the scaling API and the sample bus."""

import os
import socket
from importlib.util import find_spec

from relax_core import ClusterConfig, InputError
from relax_core.cluster_config import is_loopback

TOKEN_VARIABLE = "RELAX_TOKEN"


def service_token(config: ClusterConfig) -> str | None:
    """From the environment, as a setting would be written to the run folder."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if not token and not is_loopback(config.service_host):
        raise InputError(
            f"service_host: {config.service_host} is open to other machines, so it needs a secret. "
            f"Set one: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )
    return token


def check_bus(config: ClusterConfig) -> None:
    """A dry run may be made where TransferQueue is not installed."""
    is_open = config.bus_storage in ("MooncakeStore", "Yuanrong")
    if config.bus_options and find_spec("transfer_queue"):
        from relax_core.cluster.bus_options import check_bus_options, has_actors_of_its_own, queue_config

        if "bus_options" in config.model_fields_set:
            check_bus_options(config.bus_storage, config.bus_options)
        if config.bus_storage == "SimpleStorage" and config.ray_address:
            is_open = has_actors_of_its_own(queue_config("SimpleStorage", config.bus_options).backend.SimpleStorage)
    if is_open and not config.ray_open_ports:
        raise InputError(
            f"bus_storage: with these settings {config.bus_storage} listens beyond loopback, with no authentication. "
            "On a network that you trust, allow it with --ray-open-ports."
        )


def check_can_listen(config: ClusterConfig) -> None:
    """The scaling API starts last, when every model has been loaded."""
    host, port = config.service_host, config.service_port
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(
            f"service_host: cannot listen on {host}:{port} ({error.strerror}). "
            "Give an address of this machine, and a free --service-port."
        ) from None


def check_reachable(config: ClusterConfig, nodes: int) -> None:
    if nodes > 1 and is_loopback(config.service_host):
        raise InputError(
            f"service_host: the cluster has {nodes} nodes, and the others cannot reach {config.service_host}. "
            f"Give this machine's address in the cluster, and set {TOKEN_VARIABLE}."
        )
