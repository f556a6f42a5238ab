"""Changes to TransferQueue that it has no option for. They touch its internals, so its version range is narrow."""

from contextlib import nullcontext
from typing import Any

import ray
import zmq
from transfer_queue import client, controller
from transfer_queue.storage import simple_storage
from transfer_queue.storage.clients import StorageClientFactory, ray_storage_client
from transfer_queue.storage.managers import base
from transfer_queue.utils import zmq_utils
from zmq.utils import z85

_open_socket = zmq_utils.create_zmq_socket

# Around each request it would set torch's number of threads, which in a trainer's process is the trainer's.
client.limit_pytorch_auto_parallel_threads = simple_storage.limit_pytorch_auto_parallel_threads = lambda **_: (
    nullcontext()
)


def require_secret(secret: bytes) -> None:
    """Put all of this process's TransferQueue sockets under CurveZMQ, since its servers unpickle what they receive.

    A handshake needs the server's public key, which follows from these 32 bytes and is never sent.
    """
    server_key = z85.encode(secret)

    def open_socket(ctx: Any, socket_type: int, ip: str, identity: bytes | None = None) -> Any:
        socket = _open_socket(ctx, socket_type, ip, identity)
        if socket_type == zmq.ROUTER:
            socket.curve_secretkey, socket.curve_server = server_key, True
        else:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = zmq.curve_public(server_key)
        return socket

    for module in (zmq_utils, controller, simple_storage, base):
        module.create_zmq_socket = open_socket


def use_ray_store_index(name: str) -> None:
    """RayStore's own index actor has one name for every job on the cluster, and they would overwrite each other."""

    class PrivateClient(ray_storage_client.RayStorageClient):  # type: ignore[misc]
        def __init__(self, config: object = None) -> None:
            self.storage_actor = ray.get_actor(name, namespace=name)

    StorageClientFactory.register("RayStorageClient")(PrivateClient)
