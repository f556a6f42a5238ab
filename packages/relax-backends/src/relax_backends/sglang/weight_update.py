"""Sends weights to SGLang's servers: in buckets, under the names that its loader expects, over a process group."""

import socket
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed
from torch import Tensor

from relax_backends.megatron.families import EMBEDDING, FUSED_EXPERTS, HEAD, thinker_name
from relax_backends.model.spec import ModelSpec
from relax_backends.probe import PROBE_NAME, Probe
from relax_core import NamedTensors

# torch's type stubs leave out its store classes.
dist: Any = torch.distributed

BUCKET_BYTES = 256 * 2**20
"""A server holds a whole bucket on each of its GPUs, beside its weights."""


def parameter_shapes(spec: ModelSpec) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in spec.skeleton.named_parameters(remove_duplicate=False)}


class Buckets:
    """Reads one stream. `names` are the parameters read so far, and `probe` is set once it has arrived."""

    def __init__(self, tensors: NamedTensors, spec: ModelSpec, shapes: dict[str, torch.Size]) -> None:
        self.names: set[str] = set()
        self.probe: Probe | None = None
        self._spec, self._shapes = spec, shapes
        self._tensors = self._read(tensors)

    def take(self) -> list[tuple[str, Tensor]]:
        """The next bucket of contiguous host tensors, which is empty at the end."""
        bucket, size = [], 0
        for name, tensor in self._tensors:
            dtype = self._spec.dtype if tensor.is_floating_point() else tensor.dtype
            bucket.append((name, tensor.detach().to("cpu", dtype).contiguous()))
            if (size := size + tensor.nbytes) >= BUCKET_BYTES:
                break
        return bucket

    def _read(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if name == PROBE_NAME:
                self.probe = Probe.from_tensor(tensor)
            elif self._shapes.get(name) != tensor.shape:  # SGLang would skip it, and report success.
                raise ValueError(f"{self._spec.name} has no parameter {name} of shape {tuple(tensor.shape)}")
            else:
                self.names.add(name)
                yield from self._to_checkpoint_names(name, tensor)

    def _to_checkpoint_names(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self._spec.architecture.model_type == "qwen3_omni_moe_thinker":
            name = f"thinker.{thinker_name(name)}"
        elif self._spec.architecture.model_type == "gemma3":
            if not name.startswith("model.language_model."):
                return  # It is served on text, with a tied head.
            name = name.replace("model.language_model.", "language_model.model.", 1)
        module, _, leaf = name.rpartition(".")
        config = self._spec.text_config
        if module.endswith(".mlp.experts") and leaf in FUSED_EXPERTS:
            parts = FUSED_EXPERTS[leaf]
            for index, expert in enumerate(tensor):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{module}.{index}.{part}.weight", weight
            return
        yield name, tensor
        if config.model_type == "qwen3_moe" and config.tie_word_embeddings and name == EMBEDDING.format(body="model"):
            yield HEAD, tensor  # In SGLang this family's head is never tied.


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

    def send(self, tensors: Sequence[Tensor]) -> None:
        """Blocks until the servers have taken each tensor in turn."""
        for transfer in [self._group.broadcast(tensor, 0) for tensor in tensors]:
            transfer.wait()


def _local_address(url: str) -> tuple[socket.AddressFamily, str]:
    server = urlsplit(url)
    found = socket.getaddrinfo(server.hostname, server.port or 80, type=socket.SOCK_DGRAM)
    # Gloo joins only addresses of one family, and a server's is IPv4 wherever it has both.
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as route:
        route.connect(address)  # This only looks the route up.
        return family, route.getsockname()[0]
