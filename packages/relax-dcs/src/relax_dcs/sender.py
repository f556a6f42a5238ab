"""The trainer's side of weight sync."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from relax_dcs.broadcaster import Broadcaster, Report
from relax_dcs.client import Address, Client
from relax_dcs.membership import Membership
from relax_dcs.snapshot import ALIGNMENT

BUCKET_BYTES = 32 << 20

Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class Sender(AbstractContextManager["Sender"]):
    """Sends versions to every registered receiver, and replaces any earlier sender.

    With sharded tensors, every rank makes a `Sender` and publishes the same names in the same order.
    Exactly one is the `leader`. The others only take part in gathering, and get an empty report.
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
    ) -> None:
        if backend not in ("gloo", "nccl"):
            raise ValueError(f"backend must be 'gloo' or 'nccl', not '{backend}'.")
        if backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise ValueError("The 'nccl' backend needs a CUDA device and a CUDA build of torch. Use 'gloo'.")
        if bucket_bytes < ALIGNMENT:
            raise ValueError(f"bucket_bytes must be at least {ALIGNMENT}, not {bucket_bytes}.")
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        self._broadcaster: Broadcaster | None = None
        if leader:
            member = Membership(Client(address, timeout), "sender", "sender")
            self._broadcaster = Broadcaster(member, backend, device, bucket_bytes - bucket_bytes % ALIGNMENT, delta)

    def wait_for_receivers(self, count: int, *, timeout: float | None = None) -> None:
        """Return once `count` receivers have joined. `publish` does not wait for receivers to join."""
        if self._broadcaster:
            self._broadcaster.wait_for_receivers(count, timeout)

    def publish(self, version: int, named_tensors: Weights) -> Report:
        """Return once every receiver has applied `version`. If some cannot, serve the rest and raise `SyncError`."""
        self.start(version, named_tensors)
        return self.finish()

    def start(self, version: int, named_tensors: Weights) -> None:
        """The first half of `publish`: gather and copy the tensors, which may then change. Does not wait."""
        if self._broadcaster:
            self._broadcaster.start(version, _gathered(named_tensors))
        else:
            for _ in _gathered(named_tensors):
                pass

    def finish(self) -> Report:
        """The second half of `publish`: wait for the receivers. Does no tensor work, so any thread may call it."""
        return self._broadcaster.finish() if self._broadcaster else Report()

    def close(self) -> None:
        if self._broadcaster:
            self._broadcaster.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _gathered(named_tensors: Weights) -> Iterator[tuple[str, Tensor]]:
    """Gathers sharded tensors one at a time, so that a device never holds the whole model."""
    for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        tensor = tensor.detach()
        # Recognise a DTensor by its method, because importing the class takes a second.
        yield name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
