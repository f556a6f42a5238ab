"""What a cluster must offer a run, and who may reach its listeners. Each check comes before anything is written."""

import os
import socket
import tempfile
from importlib.util import find_spec
from pathlib import Path

from relax_core.cluster.session import require_ray
from relax_core.cluster_config import ClusterConfig, is_loopback
from relax_core.errors import InputError
from relax_core.layout import Layout
from relax_core.plugins import import_function
from relax_core.roles.role import LearnerRole
from relax_core.roles.table import ACTOR, ROLES

TOKEN_VARIABLE = "RELAX_TOKEN"


def check_cluster_settings(config: ClusterConfig) -> None:
    """What can be refused without joining a cluster."""
    require_ray()
    service_token(config)
    _check_bus(config)
    if config.on_unhealthy:
        import_function(config.on_unhealthy)


def service_token(config: ClusterConfig) -> str | None:
    """It comes from the environment, because a setting would be written to the run folder."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if not token and not is_loopback(config.service_host):
        raise InputError(
            f"service_host: {config.service_host} is open to other machines, so it needs a secret. "
            f"Set one: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )
    return token


def _check_bus(config: ClusterConfig) -> None:
    """A dry run may be made where TransferQueue is not installed."""
    is_open = config.bus_storage in ("MooncakeStore", "Yuanrong")
    if config.bus_options and find_spec("transfer_queue"):
        from relax_core.cluster.bus.options import check_bus_options

        if "bus_options" in config.model_fields_set:
            check_bus_options(config.bus_storage, config.bus_options)
    if is_open and not config.ray_open_ports:
        raise InputError(
            f"bus_storage: {config.bus_storage} listens beyond loopback, with no authentication. "
            "On a network that you trust, allow it with --ray-open-ports."
        )


def check_can_listen(config: ClusterConfig) -> None:
    """Try the scaling API's port now, because the API itself starts only after every model has loaded."""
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


def check_authenticated(config: ClusterConfig, layout: Layout) -> None:
    """Serve gives no way to keep its replicas' ports on loopback, so Ray's token is all that guards them."""
    from relax_core.cluster.nodes import nodes_without_token

    if config.ray_open_ports:
        return
    if nodes := nodes_without_token(processes.placement for processes in layout.roles.values()):
        raise InputError(
            f"ray_address: Ray runs without a token on {', '.join(nodes)}, and each role would take calls there from "
            "anyone, on every interface. Start the cluster with RAY_AUTH_MODE=token, or allow it with "
            "--ray-open-ports."
        )


def check_shared_disk(layout: Layout, save: Path, load: Path | None) -> None:
    """Each rank writes its own part of a checkpoint, so all must see one folder, and not just one of the same name."""
    from relax_core.cluster.nodes import nodes_missing

    folder = save.absolute()
    # The folder may not exist yet, and its checkpoints may be a link to another disk.
    nearest = next(place for place in (folder / "checkpoints", folder, *folder.parents) if os.path.isdir(place))  # noqa: PTH112
    loaded = sorted((load.absolute() / "checkpoints").glob("[!.]*")) if load else []
    learners = [name for name in layout.roles if name == ACTOR.name or isinstance(ROLES[name], LearnerRole)]
    with tempfile.NamedTemporaryFile(prefix=".shared-disk-check-", dir=nearest) as marker:
        missing = nodes_missing([layout.roles[name].placement for name in learners], [Path(marker.name), *loaded])
    if missing:
        nodes = missing.get(Path(marker.name))
        key, place = ("save", folder) if nodes else ("load", load)
        raise InputError(
            f"{key}: {place} is not on a disk that is shared with {', '.join(nodes or next(iter(missing.values())))}, "
            "where the trainer may run and would read and write checkpoints. Use a folder that every node mounts at "
            "the same path, or keep the trainer on this node with --node-resources actor NAME."
        )
