"""Who may reach the driver's two servers: the DCS coordinator and the scaling API."""

import os
from ipaddress import ip_address

from relax_core import ClusterConfig, InputError

TOKEN_VARIABLE = "RELAX_TOKEN"


def service_token(config: ClusterConfig) -> str | None:
    """From the environment, as a setting would be written to the run folder."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if not token and not _is_loopback(config.service_host):
        raise InputError(
            f"service_host: {config.service_host} is open to other machines, so it needs a secret. "
            f"Set one: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )
    return token


def check_reachable(config: ClusterConfig, nodes: int) -> None:
    if nodes > 1 and _is_loopback(config.service_host):
        raise InputError(
            f"service_host: the cluster has {nodes} nodes, and the others cannot reach {config.service_host}. "
            f"Give this machine's address in the cluster, and set {TOKEN_VARIABLE}."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
