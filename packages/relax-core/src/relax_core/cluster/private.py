"""A private Ray cluster: one node on this machine, started and removed by the driver."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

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

_SWEEPER_CHECK_SECONDS = 1.0

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_DAEMON_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, this gives the node a loopback address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Every wake-up of a daemon stalls all the threads of a CPU kernel, which wait for the one that it displaced.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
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
    with _Sweeper(folder) as sweeping, _fresh_token(), private_node_overrides():
        try:
            with environment_variables({**_DAEMON_SETTINGS, "HOME": folder}):
                _start(namespace=namespace, runtime_env=runtime_env, _temp_dir=folder, **options)
            sweeping.report_processes()
            yield
        finally:
            sweeping.report_processes()
            ray.shutdown()


def _start(**options: Any) -> None:
    try:
        ray.init("local", num_cpus=max(_LOGICAL_CPUS, os.cpu_count() or 1), include_dashboard=False, **options)
    except Exception as error:
        raise RunError(
            f"A local Ray cluster did not start: {error}\n"
            "Check the free memory and disk space, or join a running cluster with --ray-address."
        ) from error


class _Sweeper:
    """Keeps `sweeper.py` running, since nothing else would clean up after a driver that is killed."""

    def __init__(self, folder: str) -> None:
        self._command = [sys.executable, "-P", sweeper.__file__, folder]
        self._process = self._launch()
        self._ended = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="sweeper", daemon=True)

    def __enter__(self) -> Self:
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._keeper.join()
        self._revive()
        self._process.communicate()

    def report_processes(self) -> None:
        """Tell it which processes to kill when the driver is gone."""
        if (node := ray._private.worker._global_node) is None:
            return
        daemons = [info.process for infos in list(node.all_processes.values()) for info in infos]
        with suppress(psutil.Error, BrokenPipeError):
            tree = sweeper.process_tree({psutil.Process(daemon.pid) for daemon in daemons if daemon.poll() is None})
            assert self._process.stdin is not None
            self._process.stdin.write("".join(f"{process.pid}\n" for process in tree).encode())

    def _launch(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def _keep(self) -> None:
        while not self._ended.wait(_SWEEPER_CHECK_SECONDS):
            self._revive()

    def _revive(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        if self._process.poll() is not None:
            self._process.communicate()
            self._process = self._launch()
            self.report_processes()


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
