"""Who may reach the driver's two servers: the DCS coordinator and the scaling API."""

import os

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


def check_reachable(config: ClusterConfig, nodes: int) -> None:
    if nodes > 1 and is_loopback(config.service_host):
        raise InputError(
            f"service_host: the cluster has {nodes} nodes, and the others cannot reach {config.service_host}. "
            f"Give this machine's address in the cluster, and set {TOKEN_VARIABLE}."
        )
