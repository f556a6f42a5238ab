"""What a cluster must offer a run. Each check comes before the run folder is made or changed."""

import os.path
import tempfile
from pathlib import Path

from relax_app.config import TrainConfig
from relax_core import InputError
from relax_core.cluster.nodes import nodes_missing, nodes_without_token
from relax_core.layout import Layout
from runkit.ownership import CHECKPOINTS


def check_authenticated(config: TrainConfig, layout: Layout) -> None:
    """Serve gives no way to keep its replicas' ports on loopback, so Ray's token is all that guards them."""
    if config.ray_open_ports:
        return
    if nodes := nodes_without_token(processes.placement for processes in layout.roles.values()):
        raise InputError(
            f"ray_address: Ray runs without a token on {', '.join(nodes)}, and each role would take calls there from "
            "anyone, on every interface. Start the cluster with RAY_AUTH_MODE=token, or allow it with "
            "--ray-open-ports."
        )


def check_shared_disk(config: TrainConfig, layout: Layout) -> None:
    """Each rank writes its own part of a checkpoint. A folder that only has the same name would hold some of them."""
    folder = (config.save or config.load or Path("runs")).absolute()
    # The folder may not exist yet, and its checkpoints may be a link to another disk.
    nearest = next(place for place in (folder / CHECKPOINTS, folder, *folder.parents) if os.path.isdir(place))  # noqa: PTH112
    loaded = sorted((config.load.absolute() / CHECKPOINTS).glob("[!.]*")) if config.load else []
    placements = [layout.roles[role].placement for role in ("actor", "critic") if role in layout.roles]
    with tempfile.NamedTemporaryFile(prefix=".shared-disk-check-", dir=nearest) as marker:
        missing = nodes_missing(placements, [Path(marker.name), *loaded])
    if missing:
        nodes = missing.get(Path(marker.name))
        key, place = ("save", folder) if nodes else ("load", config.load)
        raise InputError(
            f"{key}: {place} is not on a disk that is shared with {', '.join(nodes or next(iter(missing.values())))}, "
            "where the trainer may run and would read and write checkpoints. Use a folder that every node mounts at "
            "the same path, or keep the trainer on this node with --node-resources actor NAME."
        )
