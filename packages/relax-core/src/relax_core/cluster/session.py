"""The driver's connection to Ray."""

import logging
import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from relax_core.errors import InputError

_STOP_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM),
)
_INHERITED = ("HF_", "HUGGING_FACE_HUB_TOKEN", "NCCL_", "TORCH_NCCL_", "NVTE_")


@dataclass(frozen=True)
class Cluster:
    name: str
    """The session's Ray namespace, which is also the prefix of its Serve applications' names."""
    nodes: dict[str, dict[str, float]]
    """The resources that each live node had free when the session began, by node id."""
    resources: dict[str, float]
    """Totals over the live nodes, whether or not they are in use."""
    start_timeout: float


_current: Cluster | None = None


def current_cluster() -> Cluster:
    if _current is None:
        raise RuntimeError("This needs to be inside `ray_session`")
    return _current


def require_ray() -> None:
    if missing := [name for name in ("ray", "transfer_queue", "omegaconf", "aiohttp") if find_spec(name) is None]:
        raise InputError(f"Running on Ray needs {', '.join(missing)}. Install the `ray` extra of relax-core.")


@contextmanager
def ray_session(address: str | None, *, start_timeout: float) -> Iterator[Cluster]:
    """Join the cluster at `address`, or start a private one. Nothing of the session outlives the block."""
    global _current
    require_ray()
    import ray

    from relax_core.cluster.joined import joined_cluster
    from relax_core.cluster.overrides import driver_overrides
    from relax_core.cluster.private import private_cluster

    if ray.is_initialized():
        raise RuntimeError("This process is already connected to Ray")
    name, environment = f"relax-{uuid.uuid4().hex[:8]}", _worker_environment()
    if address is None:
        connection = private_cluster(name, environment, logging_level=logging.ERROR)
    else:
        connection = joined_cluster(address, start_timeout, name, environment, logging_level=logging.ERROR)

    with driver_overrides(name), ExitStack() as connected:
        try:
            with _preserving_signal_handlers():
                connected.enter_context(connection)
            nodes = ray._private.state.available_resources_per_node()  # type: ignore[no-untyped-call]
            _current = Cluster(name, nodes, ray.cluster_resources(), start_timeout)
            yield _current
        finally:
            _current = None
            with _preserving_signal_handlers():
                connected.close()


def inherited_environment() -> dict[str, str]:
    """The driver's settings for Hugging Face and NCCL, which a role takes unless its node has its own.

    They travel in a call to the role. Ray would show a `runtime_env`, and so a token, in its dashboard and logs.
    """
    return {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}


def _worker_environment() -> dict[str, str]:
    # The standard library and site-packages are left out, because each node has its own.
    folders = [str(Path(entry).absolute()) for entry in sys.path]
    ours = [entry for entry in folders if not entry.startswith((f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"))]
    return {
        "PYTHONPATH": os.pathsep.join(ours),
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # Saves two thread switches a call.
        "RAY_SERVE_LOG_TO_STDERR": "1",  # Otherwise Serve diverts a role's output to a file.
        "TQ_NUM_THREADS": "1",
        "TQ_CLIENT_ZMQ_IO_THREADS": "1",
    }


@contextmanager
def _preserving_signal_handlers() -> Iterator[None]:
    """Ray replaces the handlers when it connects and when it disconnects, in C as well as in Python."""
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)
