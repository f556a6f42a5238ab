"""A private Ray cluster: one node on this machine, started and removed by the driver."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from relax_core.cluster import sweeper
from relax_core.cluster.overrides import environment_variables, private_node_overrides
from relax_core.errors import RunError

_LOGICAL_CPUS = 64
"""The CPUs declared to Ray's scheduler. Each of TransferQueue's storage units reserves one, but uses little."""

_LONGEST_TEMP_DIR = 25
"""A Unix socket's path may have 107 bytes, and Ray appends up to 82 to the temporary directory."""

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_DAEMON_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, this gives the node a loopback address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_process_group_cleanup_enabled": "1",  # When a role dies, Ray kills its subprocesses.
}


@contextmanager
def private_cluster(namespace: str, worker_environment: dict[str, str], **options: Any) -> Iterator[None]:
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp")
    # Ray asks cloud metadata services where it runs unless this file is in its home. Workers get the real home back.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    # By default, gloo and NCCL listen on the interface that other machines can reach.
    interfaces = {name: os.environ.get(name, _LOOPBACK) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    runtime_env = {"env_vars": {**interfaces, **worker_environment, "HOME": str(Path.home())}}
    command = [sys.executable, "-P", sweeper.__file__, folder]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as sweeper_process,
        _fresh_token(),
        private_node_overrides(),
    ):
        try:
            with environment_variables({**_DAEMON_SETTINGS, "HOME": folder}):
                _start(namespace=namespace, runtime_env=runtime_env, _temp_dir=folder, **options)
            _report_processes(sweeper_process)
            yield
        finally:
            _report_processes(sweeper_process)
            ray.shutdown()


def _start(**options: Any) -> None:
    try:
        ray.init("local", num_cpus=max(_LOGICAL_CPUS, os.cpu_count() or 1), include_dashboard=False, **options)
    except Exception as error:
        raise RunError(
            f"A local Ray cluster did not start: {error}\n"
            "Check the free memory and disk space, or join a running cluster with --ray-address."
        ) from error


def _report_processes(sweeper_process: subprocess.Popen[bytes]) -> None:
    """Tell the sweeper which processes to kill when the driver is gone."""
    if (node := ray._private.worker._global_node) is None or sweeper_process.poll() is not None:
        return
    daemons = [info.process for infos in node.all_processes.values() for info in infos]
    tree = sweeper.process_tree({psutil.Process(daemon.pid) for daemon in daemons if daemon.poll() is None})
    assert sweeper_process.stdin is not None
    sweeper_process.stdin.write("".join(f"{process.pid}\n" for process in tree).encode())


@contextmanager
def _fresh_token() -> Iterator[None]:
    """Use a new token. By default, Ray writes one to the user's home and reuses it for every cluster."""
    try:
        with environment_variables({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            _reload_authentication()
            yield
    finally:
        _reload_authentication()


def _reload_authentication() -> None:
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
