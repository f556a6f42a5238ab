"""A Ray cluster of the driver's own, on this machine."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from relax_core.cluster import sweeper
from relax_core.errors import RunError

_LOGICAL_CPUS = 64
"""Only a count for Ray's scheduler: TransferQueue's storage units ask for one each."""

_LONGEST_TEMP_DIR = 25
"""Ray's socket paths add up to 82 bytes to it, and may have 107."""

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_DAEMON_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, this gives the node a loopback address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_process_group_cleanup_enabled": "1",  # A dead role takes its subprocesses with it.
}


@contextmanager
def private_cluster(namespace: str, worker_variables: dict[str, str], **options: Any) -> Iterator[None]:
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp")
    # Ray asks cloud metadata services where it runs unless this file is in its home. Workers get the real home back.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    # Left to themselves, gloo and NCCL listen on the interface that other machines reach.
    interfaces = {name: os.environ.get(name, _LOOPBACK) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    runtime_env = {"env_vars": {**interfaces, **worker_variables, "HOME": str(Path.home())}}
    command = [sys.executable, "-P", sweeper.__file__, folder]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as sweeping,
        _fresh_token(),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        try:
            with _variables({**_DAEMON_SETTINGS, "HOME": folder}), _daemons_in_their_own_sessions():
                _start(namespace=namespace, runtime_env=runtime_env, _temp_dir=folder, **options)
            _report_processes(sweeping)
            yield
        finally:
            _report_processes(sweeping)
            ray.shutdown()


def _start(**options: Any) -> None:
    try:
        ray.init("local", num_cpus=max(_LOGICAL_CPUS, os.cpu_count() or 1), include_dashboard=False, **options)
    except Exception as error:
        raise RunError(
            f"A local Ray cluster did not start: {error}\n"
            "Check the free memory and disk space, or join a running cluster with --ray-address."
        ) from error


@contextmanager
def _daemons_in_their_own_sessions() -> Iterator[None]:
    """A hang-up or a SIGTERM often goes to the driver's whole process group, and saving needs the cluster alive."""
    with patch.object(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True)):
        yield


def _report_processes(sweeping: subprocess.Popen[bytes]) -> None:
    if (node := ray._private.worker._global_node) is None or sweeping.poll() is not None:
        return
    daemons = [info.process for infos in node.all_processes.values() for info in infos]
    family = sweeper.family({psutil.Process(daemon.pid) for daemon in daemons if daemon.poll() is None})
    assert sweeping.stdin is not None
    sweeping.stdin.write("".join(f"{process.pid}\n" for process in family).encode())


@contextmanager
def _fresh_token() -> Iterator[None]:
    """Left to itself, Ray would write one token into the user's home and use it for every cluster."""
    try:
        with _variables({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            _reload_authentication()
            yield
    finally:
        _reload_authentication()


def _reload_authentication() -> None:
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, keeps what others set meanwhile."""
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
