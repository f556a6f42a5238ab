"""torch.distributed's default group, formed through the coordinator."""

import fcntl
import ipaddress
import os
import secrets
import socket
import struct
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from relax_dcs.client import Address, Client
from relax_dcs.errors import DcsError, SyncError
from relax_dcs.store import CoordinatorStore

_SIOCGIFADDR = 0x8915
_STORES: list[CoordinatorStore] = []  # Keeps the stores alive: torch uses its store again for each new subgroup.


def join_process_group(
    address: Address | str, name: str, rank: int, world_size: int, *, backend: str = "gloo", timeout: float = 120.0
) -> None:
    """Initialise the default group with the other ranks that pass this `name`. A restarted group may reuse it.

    `timeout` bounds the wait for those ranks, and each of the group's collectives.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    client = Client(address, timeout)
    client.await_coordinator()
    ticket, deadline = secrets.token_hex(8), time.monotonic() + timeout
    while not (reply := client.call("join", name=name, rank=rank, size=world_size, ticket=ticket))["prefix"]:
        if time.monotonic() > deadline:
            missing = tuple(f"{name} rank {other}" for other in range(world_size) if other not in reply["present"])
            raise SyncError(
                f"{', '.join(missing)} did not join the process group within {timeout:g} s. "
                "Read that process's log, or raise the time-out if it is only slow to start.",
                missing,
            )
    store = CoordinatorStore(client, reply["prefix"])
    _STORES.append(store)
    # Torch takes the interface for this group and its subgroups only from the environment.
    for variable in ["GLOO_SOCKET_IFNAME", *(["NCCL_SOCKET_IFNAME"] if "nccl" in backend else [])]:
        if variable not in os.environ:
            os.environ[variable] = _interface(client.local_ip(), variable)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout))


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
