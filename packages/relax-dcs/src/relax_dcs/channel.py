"""A process group, separate from torch's default one, that broadcasts host memory from rank 0."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from relax_dcs.client import Client
from relax_dcs.errors import TransferError
from relax_dcs.process_group import CoordinatorStore

_POLL_INTERVAL = timedelta(seconds=0.1)


@dataclass(eq=False)
class Transfer:
    work: dist.Work
    host: Tensor
    wire: Tensor


class Channel:
    """Every wait can be cancelled: it calls `check` several times a second, and stops if that raises."""

    def __init__(self, client: Client, key: str, rank: int, size: int, backend: str, device: torch.device) -> None:
        self.key = key
        self.backend = backend
        self._client = client
        self._rank, self._size = rank, size
        self._device = device if backend == "nccl" else torch.device("cpu")
        self._closed = False
        self._store = CoordinatorStore(client, key, self._raise_if_closed)
        self._group: Any = None
        self._in_flight: list[Transfer] = []

    def connect(self, check: Callable[[], None]) -> None:
        if self._group is not None:
            return
        # Torch's constructors cannot be interrupted, so they run on a thread that can be abandoned.
        future: Future[Any] = Future()
        threading.Thread(target=self._create, args=(future,), name="dcs-connect", daemon=True).start()
        self._wait_until(lambda: bool(wait([future], _POLL_INTERVAL.total_seconds()).done), check)
        self._group = future.result()

    def broadcast(self, host: Tensor) -> Transfer:
        """Start sending `host` (on rank 0) or receiving into it (on other ranks)."""
        wire = host
        if self.backend == "nccl":
            wire = host.to(self._device) if self._rank == 0 else torch.empty_like(host, device=self._device)
        self._in_flight.append(Transfer(self._group.broadcast(wire, 0), host, wire))
        return self._in_flight[-1]

    def wait(self, transfer: Transfer, check: Callable[[], None]) -> None:
        self._wait_until(lambda: self._poll(transfer.work), check)
        transfer.work.wait()
        self._in_flight.remove(transfer)
        if self._rank and transfer.wire is not transfer.host:
            transfer.host.copy_(transfer.wire)

    def drain(self, check: Callable[[], None], *, keep: int = 0) -> None:
        """Wait until at most `keep` transfers are in flight."""
        while len(self._in_flight) > keep:
            self.wait(self._in_flight[0], check)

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

    def _wait_until(self, done: Callable[[], bool], check: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._client.timeout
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
        options._devices = [gloo.create_device(hostname=self._client.local_ip())]
        options._timeout = timedelta(seconds=self._client.timeout + 5)
        return gloo(self._store, self._rank, self._size, options)

    def _nccl(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        # Torch's watchdog ends the process at its time-out, so ours must expire well before it.
        options._timeout = timedelta(seconds=4 * self._client.timeout + 60)
        with torch.cuda.device(self._device):
            group = nccl(self._store, self._rank, self._size, options)
            # The first collective builds the communicator, and blocks while it does.
            group.broadcast(torch.zeros(1, device=self._device), 0).wait()
        return group
