"""A process group, separate from torch's default one: gloo for host memory, and NCCL for a GPU's."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from relax_dcs.buffers import HOST
from relax_dcs.client import Client
from relax_dcs.errors import TransferError
from relax_dcs.process_group import CoordinatorStore, choose_interface

_POLL_INTERVAL = timedelta(seconds=0.1)
_NEVER = timedelta(days=3650)


@dataclass(eq=False)
class Transfer:
    work: dist.Work
    tensor: Tensor


class Channel:
    """A wait calls `check` several times a second, and stops if that raises.

    In a `patient` channel, the other ranks wait for rank 0 without a time limit.
    """

    def __init__(
        self, client: Client, key: str, rank: int, size: int, device: torch.device, *, patient: bool = False
    ) -> None:
        self.device = device
        self.backend = "gloo" if device == HOST else "nccl"
        self._client = client
        self._rank, self._size, self._patient = rank, size, patient
        self._closed = False
        self._store = CoordinatorStore(client, key, self._raise_if_closed)
        self._group: Any = None
        self._in_flight: list[Transfer] = []

    def connect(self, check: Callable[[], None]) -> None:
        # Torch's constructors cannot be interrupted, so they run on a thread that can be abandoned.
        future: Future[Any] = Future()
        threading.Thread(target=self._create, args=(future,), name="dcs-connect", daemon=True).start()
        self._wait_until(lambda: bool(wait([future], _POLL_INTERVAL.total_seconds()).done), check)
        self._group = future.result()

    def broadcast(self, tensor: Tensor) -> Transfer:
        """Start sending `tensor` (on rank 0) or receiving into it (on other ranks)."""
        self._in_flight.append(transfer := Transfer(self._group.broadcast(tensor, 0), tensor))
        return transfer

    def wait(self, transfer: Transfer, check: Callable[[], None], *, timeout: float | None = None) -> None:
        self._wait_until(lambda: self._poll(transfer.work), check, timeout)
        transfer.work.wait()
        self._in_flight.remove(transfer)

    def gather(self, segments: Tensor, sizes: Sequence[int]) -> Callable[[], None]:
        """On rank 0, start receiving `sizes[rank]` elements from each rank, in rank order. Returns the wait."""
        if self.backend == "nccl":
            work = self._group.alltoall_base(segments[: sum(sizes)], segments[:0], sizes, [0] * self._size)
            self._in_flight.append(transfer := Transfer(work, segments))
            return lambda: self.wait(transfer, lambda: None)
        # Gloo's all-to-all would connect every pair of ranks.
        senders = [rank for rank, size in enumerate(sizes) if size]
        targets = segments[: sum(sizes)].split([sizes[rank] for rank in senders]) if senders else ()
        works = [self._group.recv([target], rank, 0) for rank, target in zip(senders, targets, strict=True)]

        def wait_for_all() -> None:
            for work in works:
                work.wait(timedelta(seconds=self._client.timeout))

        return wait_for_all

    def contribute(self, segment: Tensor) -> None:
        """Another rank's side of `gather`."""
        self._raise_if_closed()
        if self.backend == "nccl":
            nothing = [0] * self._size
            work = self._group.alltoall_base(segment[:0], segment, nothing, [len(segment), *nothing[1:]])
            work.wait()  # This orders the stream, and does not block.
        elif len(segment):
            self._group.send([segment], 0, 0).wait()

    def close(self) -> None:
        """Never blocks. Transfers still in flight may keep using their tensors."""
        self._closed = True
        if self._in_flight or self.backend == "nccl":
            threading.Thread(target=self._dispose, name="dcs-dispose", daemon=True).start()
        else:
            self._group = None

    def _dispose(self) -> None:
        if self.backend == "nccl" and self._group is not None:
            self._group.abort()
        # Gloo cannot abort, and its destructor blocks on transfers in flight, so wait for them to time out.
        while self.backend == "gloo" and not all(transfer.work.is_completed() for transfer in self._in_flight):
            time.sleep(1)
        self._group = None
        self._in_flight.clear()

    def _poll(self, work: dist.Work) -> bool:
        if self.backend == "nccl":
            # Poll, because a timed wait that expires would abort the communicator.
            if not work.is_completed():
                time.sleep(0.0002)
            return work.is_completed()
        try:
            return work.wait(_POLL_INTERVAL)
        except RuntimeError:  # Either the wait expired, or the transfer failed and `wait` will raise again.
            return work.is_completed()

    def _wait_until(self, done: Callable[[], bool], check: Callable[[], None], timeout: float | None = None) -> None:
        deadline = time.monotonic() + (timeout or self._client.timeout)
        while not done():
            check()
            if time.monotonic() > deadline:
                raise TransferError(f"the transfer made no progress for {self._client.timeout:g} s")

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise TransferError("the group was closed")

    def _create(self, future: Future[Any]) -> None:
        try:
            future.set_result(self._nccl() if self.backend == "nccl" else self._gloo())
        except Exception as error:
            future.set_exception(TransferError(f"the {self.backend} group did not form ({error})"))

    def _gloo(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # Connect a pair of ranks only once it is used: all pairs of 512 would be 131,000 connections.
        options._devices = [gloo.create_device(hostname=self._client.local_ip(), lazy_init=self._patient)]
        options._timeout = _NEVER if self._patient else timedelta(seconds=self._client.timeout + 5)
        return gloo(self._store, self._rank, self._size, options)

    def _nccl(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        # Torch's watchdog ends the process at its time-out, so ours must expire well before it.
        options._timeout = _NEVER if self._patient else timedelta(seconds=4 * self._client.timeout + 60)
        choose_interface(self._client, "NCCL_SOCKET_IFNAME")
        with torch.cuda.device(self.device):
            group = nccl(self._store, self._rank, self._size, options)
            # The first collective builds the communicator, and blocks while it does.
            group.broadcast(torch.zeros(1, device=self.device), 0).wait()
        return group
