"""The trainer's side of weight sync."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from relax_dcs.broadcaster import Broadcaster, Report
from relax_dcs.client import Address, Client
from relax_dcs.layout import ALIGNMENT
from relax_dcs.membership import Membership
from relax_dcs.ranks import Follower, Leader
from relax_dcs.ring import gpu_id
from relax_dcs.share import Shards

BUCKET_BYTES = 32 << 20

Weights = Mapping[str, Tensor | Shards] | Iterable[tuple[str, Tensor | Shards]]


class Sender(AbstractContextManager["Sender"]):
    """Sends versions to every registered receiver, and replaces any earlier sender.

    With sharded tensors, every rank makes a `Sender` and publishes the same names in the same order. Given `rank` and
    `world_size`, each sends its own shards and rank 0 leads. Otherwise DTensors are gathered for the one `leader`.
    The other ranks get an empty report.
    """

    def __init__(
        self,
        address: Address | str,
        *,
        backend: str = "gloo",
        bucket_bytes: int = BUCKET_BYTES,
        delta: bool = False,
        timeout: float = 120.0,
        leader: bool = True,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if backend not in ("gloo", "nccl"):
            raise ValueError(f"backend must be 'gloo' or 'nccl', not '{backend}'.")
        if backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise ValueError("The 'nccl' backend needs a CUDA device and a CUDA build of torch. Use 'gloo'.")
        if bucket_bytes < ALIGNMENT:
            raise ValueError(f"bucket_bytes must be at least {ALIGNMENT}, not {bucket_bytes}.")
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
        if world_size > 1 and not leader:
            raise ValueError("With a world_size, rank 0 is the leader. Leave out 'leader'.")
        # Deltas are made in host memory.
        gpu = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" and not delta else None
        self._rank, self._world_size, self._delta = rank, world_size, delta
        self._broadcaster: Broadcaster | None = None
        self._ranks: Leader | Follower | None = None
        client = Client(address, timeout)
        if rank:
            self._ranks = Follower(client, rank, world_size, gpu, bucket_bytes)
        elif leader:
            self._ranks = Leader(client, world_size, gpu, bucket_bytes)
            self._broadcaster = Broadcaster(
                Membership(client, "sender", "sender", gpu_id(gpu)), self._ranks, gpu, delta
            )

    def wait_for_receivers(self, count: int, *, timeout: float | None = None) -> None:
        """Return once `count` receivers have joined. `publish` does not wait for receivers to join."""
        if self._broadcaster:
            self._broadcaster.wait_for_receivers(count, timeout)

    def publish(self, version: int, named_tensors: Weights, *, copy: bool = True) -> Report:
        """Return once every receiver has applied `version`. If some cannot, serve the rest and raise `SyncError`."""
        self.start(version, named_tensors, copy=copy)
        return self.finish()

    def start(self, version: int, named_tensors: Weights, *, copy: bool = True) -> None:
        """The first half of `publish`: copy this rank's shards to host memory, so they may change. Does not wait.

        Without `copy` they are read in place. They must then not change before `finish`, nor be freed before `keep`
        or the next `start`. Once they have changed, a late joiner waits for the next version.
        """
        shards, copy = self._own_shards(named_tensors), copy or self._delta
        if self._broadcaster:
            self._broadcaster.start(version, shards, copy=copy)
        elif isinstance(self._ranks, Follower):
            self._ranks.start(shards, copy=copy, delta=self._delta)
        else:
            for _ in shards:
                pass

    def finish(self) -> Report:
        """The second half of `publish`: wait for the receivers. Does no tensor work, so any thread may call it."""
        if isinstance(self._ranks, Follower):
            self._ranks.finish()
        return self._broadcaster.finish() if self._broadcaster else Report()

    def keep(self) -> None:
        """After a publish without `copy`, make the copy for late joiners after all. It is not a collective."""
        if self._ranks:
            self._ranks.keep()

    def close(self) -> None:
        if end := self._broadcaster or self._ranks:
            end.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_shards(self, named_tensors: Weights) -> Iterator[tuple[str, Shards]]:
        loads = [(0, rank) for rank in range(self._world_size)]
        for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            if isinstance(tensor, Shards):
                yield name, tensor
                continue
            # Recognise a DTensor by its method, because importing the class takes a second.
            if hasattr(tensor, "full_tensor") and self._world_size > 1:
                yield name, Shards.of(tensor)
                continue
            whole = tensor.detach()
            whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole
            # Every rank has this tensor, and all agree on which of them has sent least so far.
            _, owner = heapq.heapreplace(loads, (loads[0][0] + whole.nbytes, loads[0][1]))
            yield name, Shards(whole.shape, whole.dtype, [([0] * whole.ndim, whole)] if owner == self._rank else [])
