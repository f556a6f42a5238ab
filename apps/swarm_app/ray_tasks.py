"""A sweep's runs as tasks on a Ray cluster that is already running."""

import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from runkit import UsageError
from runkit.sweep import POLL_SECONDS, Job, Outcome
from swarm_app.sweep import run_locally


@contextmanager
def joined(address: str) -> Iterator[int]:
    """Yields the cluster's number of CPUs."""
    if set(address) & set("@?"):
        raise UsageError("ray_address takes the head node's HOST:PORT or auto. A token goes in RAY_AUTH_TOKEN.")
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes.
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        with _command_line_hidden():
            ray.init(address, log_to_driver=False)
    except (OSError, OverflowError, RuntimeError, ValueError, RayError) as error:
        raise UsageError(
            f"ray_address: no Ray cluster can be joined at {address}: {str(error).strip().rstrip('.')}. "
            "Give its head node's HOST:PORT or auto, or start one with `ray start --head`."
        ) from None
    try:
        yield int(ray.cluster_resources().get("CPU", 0))
    finally:
        ray.shutdown()


@contextmanager
def _command_line_hidden() -> Iterator[None]:
    """Ray logs the command line and shows it on the dashboard, and it may hold a secret. No option turns that off."""
    utils: Any = ray._private.utils
    original, utils.get_entrypoint_name = utils.get_entrypoint_name, lambda: "train-swarm"
    try:
        yield
    finally:
        utils.get_entrypoint_name = original


def run_as_task(job: Job, should_stop: Callable[[], bool]) -> Outcome | None:
    """Run the job on any node. Ray starts it again if that node is lost."""
    needs = {"num_cpus": job.settings["threads"], "num_gpus": int(job.settings["device"].startswith("cuda"))}
    remote: Any = ray.remote(_run_on_a_node)
    task = remote.options(name=job.folder.name, **needs).remote(job)
    while not ray.wait([task], timeout=POLL_SECONDS)[0]:
        if should_stop():
            ray.cancel(task)
            break
    try:
        outcome: Outcome | None = ray.get(task)
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        return None if should_stop() else Outcome(error=f"{type(error).__name__}: {cause}")
    return outcome


def _run_on_a_node(job: Job) -> Outcome | None:
    # Ray cancels a task through SIGINT's handler. A node that a script started in the background ignores that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return run_locally(job)
