"""Forms process groups through the coordinator, in place of a `TCPStore`, which listens on every interface."""

import fcntl
import ipaddress
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Self

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from relax_dcs.client import Address, Client
from relax_dcs.errors import DcsError, SyncError

_SIOCGIFADDR = 0x8915
_STORES: list["CoordinatorStore"] = []  # Keeps the stores alive: torch uses its store again for each new subgroup.


def join_process_group(
    address: Address | str, name: str, rank: int, world_size: int, *, backend: str = "gloo", timeout: float = 120.0
) -> None:
    """Initialise the default group with the other ranks that pass this `name`. A restarted group may reuse it.

    `timeout` bounds the wait for those ranks, and each of the group's collectives.
    """
    client = Client(address, timeout)
    store = CoordinatorStore(client, meet(client, name, rank, world_size))
    _STORES.append(store)
    # Torch takes the interface for this group and its subgroups only from the environment.
    for variable in ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if "nccl" in backend else [])]:
        choose_interface(client, variable)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout))


def meet(client: Client, name: str, rank: int, world_size: int) -> str:
    """Wait for the other ranks that pass this `name`, and return a fresh prefix for their keys."""
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    client.await_coordinator()
    ticket, deadline = secrets.token_hex(8), time.monotonic() + client.timeout
    while not (reply := client.call("join", name=name, rank=rank, size=world_size, ticket=ticket))["prefix"]:
        if time.monotonic() > deadline:
            missing = tuple(f"{name} rank {other}" for other in range(world_size) if other not in reply["present"])
            raise SyncError(
                f"{', '.join(missing)} did not join the process group within {client.timeout:g} s. "
                "Read that process's log, or raise the time-out if it is only slow to start.",
                missing,
            )
    return str(reply["prefix"])


def choose_interface(client: Client, variable: str) -> None:
    """Unless `variable` is set, set it to the interface that reaches the coordinator."""
    if variable not in os.environ:
        os.environ[variable] = _interface(client.local_ip(), variable)


def _interface(ip: str, variable: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            if name in ("lo", "lo0") and ipaddress.ip_address(ip).is_loopback:
                return name
            with suppress(OSError):  # An interface with no address.
                request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(request[20:24]) == ip:
                    return name
    raise DcsError(f"No network interface has {ip} as its first address. Set {variable} to the one to use.")


class CoordinatorStore(Store):
    """Torch does not keep this Python object alive, so hold a reference for as long as its group exists.

    `check` is called while waiting, and raises to cancel.
    """

    def __init__(self, client: Client, prefix: str, check: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._client = client
        self._prefix = f"{prefix}/"
        self._check = check

    def set(self, key: str, value: str | bytes) -> None:
        self._client.call("put", key=self._prefix + key, value=_text(value))

    def get(self, key: str) -> bytes:
        return self._await([key], self._client.timeout)[0].encode("latin-1")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._await(keys, timeout.total_seconds() if timeout else self._client.timeout)

    def check(self, keys: list[str]) -> bool:
        return None not in self._client.call("get", keys=[self._prefix + key for key in keys], wait=False)

    def add(self, key: str, value: int) -> int:
        return int(self._client.call("add", key=self._prefix + key, amount=value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        change = {"expected": _text(expected_value), "value": _text(desired_value)}
        return str(self._client.call("swap", key=self._prefix + key, **change)).encode("latin-1")

    def delete_key(self, key: str) -> bool:
        return bool(self._client.call("delete", key=self._prefix + key))

    def clone(self) -> Self:
        return self

    def _await(self, keys: list[str], seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds
        while True:
            values: list[str] = self._client.call("get", keys=[self._prefix + key for key in keys], wait=True)
            missing = [key for key, value in zip(keys, values, strict=True) if value is None]
            if not missing:
                return values
            self._check()
            if time.monotonic() > deadline:
                raise DcsError(
                    f"A rank of group {self._prefix} did not post {', '.join(missing)} within {seconds:g} s. "
                    "The key ends in that rank's number: read its log."
                )


def _text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")
