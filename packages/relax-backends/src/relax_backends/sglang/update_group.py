"""The process group that carries buckets to SGLang servers that may share no memory with this process."""

import socket
import uuid
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed
from torch import Tensor

# torch's type stubs leave out its store classes.
dist: Any = torch.distributed


class UpdateGroup:
    """A gloo group apart from any default one. It needs no GPU in this process, and can fill the servers' GPU tensors.

    `size` counts this process. It listens only on the address by which this host reaches `server`.
    """

    def __init__(self, server: str, size: int, timeout: float) -> None:
        self.name = f"relax-{uuid.uuid4().hex}"
        self._size, self._timeout = size, timedelta(seconds=timeout)
        family, self._host = _local_address(server)
        listener = socket.create_server((self._host, 0), family=family)
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._host,
            self._port,
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._group: Any = None

    def init_request(self, first_rank: int) -> dict[str, Any]:
        """The body of `/init_weights_update_group` for the server whose ranks start at `first_rank`."""
        return {
            "master_address": self._host,
            "master_port": self._port,
            "rank_offset": first_rank,
            "world_size": self._size,
            "group_name": self.name,
            "backend": "gloo",
        }

    def join(self) -> None:
        """Blocks until every server has joined."""
        store = self._store
        # The prefixes that SGLang, and then torch for a group and for its first device type, put on their keys.
        for prefix in (self.name, f"{self.name}/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        # Only these private options bind gloo to one address without changing the process's environment.
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host)]
        options._timeout = self._timeout
        self._group = dist.ProcessGroupGloo(store, 0, self._size, options)

    def send(self, flat: Tensor) -> None:
        """Blocks until the servers have taken it."""
        self._group.broadcast(flat, 0).wait()


def _local_address(url: str) -> tuple[socket.AddressFamily, str]:
    server = urlsplit(url)
    found = socket.getaddrinfo(server.hostname, server.port or 80, type=socket.SOCK_DGRAM)
    # Gloo joins only addresses of one family, and a server's is IPv4 wherever it has both.
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as route:
        route.connect(address)  # This only looks the route up.
        return family, route.getsockname()[0]
