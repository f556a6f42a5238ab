"""A standalone process group that broadcasts host bytes from rank 0, and whose waits can be given up."""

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
from relax_dcs.store import CoordinatorStore

_SLICE = timedelta(seconds=0.1)


@dataclass(eq=False)
class Transfer:
    work: dist.Work
    host: Tensor
    wire: Tensor


class Channel:
    """Each wait takes a `check`, which is called several times a second and raises to give up."""

    def __init__(self, client: Client, key: str, rank: int, size: int, backend: str, device: torch.device) -> None:
        self.key = key
        self.backend = backend
        self._client = client
        self._rank, self._size = rank, size
        self._device = device if backend == "nccl" else torch.device("cpu")
        self._closed = False
        self._store = CoordinatorStore(client, key, self._stop_if_closed)
        self._group: Any = None
        self._open: list[Transfer] = []

    def connect(self, check: Callable[[], None]) -> None:
        if self._group is not None:
            return
        # Torch's constructors cannot be interrupted, so they get a thread that can be left behind.
        made: Future[Any] = Future()
        threading.Thread(target=self._create, args=(made,), name="dcs-connect", daemon=True).start()
        self._until(lambda: bool(wait([made], _SLICE.total_seconds()).done), check)
        self._group = made.result()

    def broadcast(self, host: Tensor) -> Transfer:
        """Start to send `host` (on rank 0) or to fill it (elsewhere)."""
        wire = host
        if self.backend == "nccl":
            wire = host.to(self._device) if self._rank == 0 else torch.empty_like(host, device=self._device)
        self._open.append(Transfer(self._group.broadcast(wire, 0), host, wire))
        return self._open[-1]

    def wait(self, transfer: Transfer, check: Callable[[], None]) -> None:
        self._until(lambda: self._completes(transfer.work), check)
        transfer.work.wait()
        self._open.remove(transfer)
        if self._rank and transfer.wire is not transfer.host:
            transfer.host.copy_(transfer.wire)

    def drain(self, check: Callable[[], None], *, keep: int = 0) -> None:
        """Wait until at most `keep` transfers are open."""
        while len(self._open) > keep:
            self.wait(self._open[0], check)

    def close(self) -> None:
        """Never waits for a peer. Transfers still open may go on using their tensors."""
        self._closed = True
        if self._open or self.backend == "nccl":
            threading.Thread(target=self._dispose, name="dcs-dispose", daemon=True).start()
        else:
            self._group = None

    def _dispose(self) -> None:
        if self.backend == "nccl" and self._group is not None:
            self._group.abort()
        # Gloo has no abort, and its destructor waits for open transfers: they end at its own time-out.
        while self.backend == "gloo" and not all(transfer.work.is_completed() for transfer in self._open):
            time.sleep(1)
        self._group = None
        self._open.clear()

    def _completes(self, work: dist.Work) -> bool:
        if self.backend == "nccl":
            # A timed wait that runs out would abort the communicator.
            if not work.is_completed():
                time.sleep(0.0002)
            return work.is_completed()
        try:
            return work.wait(_SLICE)
        except RuntimeError:  # The slice ran out, or the transfer failed, which the final wait raises again.
            return work.is_completed()

    def _until(self, done: Callable[[], bool], check: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._client.timeout
        while not done():
            check()
            if time.monotonic() > deadline:
                raise TransferError(f"the transfer made no progress for {self._client.timeout:g} s")

    def _stop_if_closed(self) -> None:
        if self._closed:
            raise TransferError("the group was given up")

    def _create(self, made: Future[Any]) -> None:
        try:
            made.set_result(self._nccl() if self.backend == "nccl" else self._gloo())
        except Exception as error:
            made.set_exception(TransferError(f"the {self.backend} group did not form ({error})"))

    def _gloo(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self._client.local_ip())]
        options._timeout = timedelta(seconds=self._client.timeout + 5)
        return gloo(self._store, self._rank, self._size, options)

    def _nccl(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        # Torch's watchdog ends the process at its time-out, so ours must come well before.
        options._timeout = timedelta(seconds=4 * self._client.timeout + 60)
        with torch.cuda.device(self._device):
            group = nccl(self._store, self._rank, self._size, options)
            # The first collective builds the communicator, and blocks while it does.
            group.broadcast(torch.zeros(1, device=self._device), 0).wait()
        return group
