"""The trainer's end."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from relax_dcs.client import Address, Client
from relax_dcs.courier import Courier, Report
from relax_dcs.member import Member
from relax_dcs.snapshot import ALIGNMENT

BUCKET_BYTES = 32 << 20

Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class Sender:
    """Sends versions to every registered receiver, and takes over from any earlier sender.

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
        self._courier: Courier | None = None
        if leader:
            member = Member(Client(address, timeout), "sender", "sender")
            self._courier = Courier(member, backend, device, bucket_bytes - bucket_bytes % ALIGNMENT, delta)

    def wait_for_receivers(self, count: int, *, timeout: float | None = None) -> None:
        """Return once that many have joined. `publish` waits for none that has not."""
        if self._courier:
            self._courier.wait_for_receivers(count, timeout)

    def publish(self, version: int, named_tensors: Weights) -> Report:
        """Return once every receiver has applied `version`. If some cannot, serve the rest and raise `SyncError`."""
        self.start(version, named_tensors)
        return self.finish()

    def start(self, version: int, named_tensors: Weights) -> None:
        """The first half of `publish`: gather and copy the tensors, which may then change. Waits for no receiver."""
        if self._courier:
            self._courier.start(version, _gathered(named_tensors))
        else:
            for _ in _gathered(named_tensors):
                pass

    def finish(self) -> Report:
        """The second half of `publish`: wait for the receivers. Does no tensor work, so any thread may call it."""
        return self._courier.finish() if self._courier else Report()

    def close(self) -> None:
        if self._courier:
            self._courier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _gathered(named_tensors: Weights) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time, so that a sharded model is never whole on a device."""
    for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        tensor = tensor.detach()
        # Told by its method, because importing `DTensor` takes a second.
        yield name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
