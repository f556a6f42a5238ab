"""Connecting to a Ray cluster that is already running, and cleaning up afterwards."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError

from relax_core.cluster import directory
from relax_core.cluster.overrides import environment_variables
from relax_core.errors import InputError, RunError

# A gRPC server, as Ray's is, answers the HTTP/2 preface with a SETTINGS frame.
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"

_ADVICE = (
    "Check it with `ray status`, start one with `ray start --head`, or leave --ray-address out for a private one."
)


@contextmanager
def joined_cluster(
    address: str, start_timeout: float, namespace: str, worker_environment: dict[str, str], **options: Any
) -> Iterator[None]:
    try:
        _connect(address, namespace=namespace, runtime_env={"env_vars": worker_environment}, **options)
        actor_class: Any = ray.remote(_Cleaner)
        cleaner = actor_class.options(num_cpus=0, lifetime="detached").remote(namespace)
        pending = cleaner.wait_forever.remote()
        try:
            _await_cleaner(cleaner.watch.remote([pending]), address, start_timeout)
            yield
        finally:
            with suppress(RayError):
                ray.get(cleaner.clean_up.remote(), timeout=60)
            ray.kill(cleaner)
    finally:
        ray.shutdown()


class _Cleaner:
    """Deletes the session's Serve applications, which would otherwise outlive a driver that is killed."""

    def __init__(self, session: str) -> None:
        self._session = session

    async def wait_forever(self) -> None:
        await asyncio.Event().wait()

    async def watch(self, owned_by_driver: list[Any]) -> None:
        """Clean up when the driver dies, which Ray reports as an error in the pending result that it owns."""
        self._watching = asyncio.create_task(self._clean_up_after(owned_by_driver[0]))

    async def clean_up(self) -> None:
        from relax_core.cluster import applications

        await asyncio.to_thread(applications.delete_all, self._session)
        await asyncio.to_thread(directory.forget_all, self._session)

    async def _clean_up_after(self, pending: Any) -> None:
        with suppress(RayError):
            await pending
        try:
            await self.clean_up()
        finally:
            ray.kill(ray.get_runtime_context().current_actor)


def _await_cleaner(reply: Any, address: str, seconds: float) -> None:
    try:
        ray.get(reply, timeout=seconds)
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise RunError(
            f"The Ray cluster at {address} could not start a process within {seconds:g} s: {cause}\n"
            "Check that this package is installed on every node, or raise --service-start-timeout."
        ) from error


def _connect(address: str, **options: Any) -> None:
    if address != "auto":
        _check_reachable(address)
    try:
        with environment_variables({"RAY_gcs_server_port_wait_time_s": "1"}):  # One attempt, rather than 20.
            ray.init(address, **options)
    except AuthenticationError as error:
        raise InputError(
            f"The Ray cluster at {address} cannot be joined without its token. "
            "Set RAY_AUTH_TOKEN to the cluster's, which is in ~/.ray/auth_token on its head node, "
            "or RAY_AUTH_MODE=disabled if the cluster uses none."
        ) from error
    except (OSError, RuntimeError, ValueError, RayError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"No Ray cluster at {address} can be joined from this machine, which must be one of its nodes: {cause}. "
            f"{_ADVICE}"
        ) from error


def _check_reachable(address: str) -> None:
    """Fail at once on a wrong address, which Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or set(host) & set("/@?") or not port.isdecimal() or int(port) > 65535:
        raise InputError("--ray-address must be the head node's HOST:PORT, or 'auto'. A token goes in RAY_AUTH_TOKEN.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_HTTP2_PREFACE)
                if connection.recv(9)[3:4] != _HTTP2_SETTINGS:
                    raise ConnectionError("another kind of server has that port (Ray's is usually 6379)")
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address}: {error.strerror or error}. {_ADVICE}") from error
