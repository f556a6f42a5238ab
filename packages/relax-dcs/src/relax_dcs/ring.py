"""A ring of buckets that one process fills, and that others on its node or its GPU read where they lie.

The memory is an anonymous file or a CUDA allocation, so it goes with its processes however they end.
"""

import ctypes
import hmac
import json
import mmap
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from relax_dcs.buffers import HOST, allocate, synchronize
from relax_dcs.errors import TransferError

Result = TypeVar("Result")

SLOTS = 3
_MFD_CLOEXEC = 1
_POLL_SECONDS = 0.1
_DROPPED_OUT = "another process on the node dropped out"
_HEADER = struct.Struct("3q")


class Header(NamedTuple):
    """`changes` is the number of changed words if the payload is a delta, or else -1."""

    size: int
    changes: int
    checksum: int


def this_node() -> str:
    """Equal for processes that can reach each other's abstract sockets. Where there are none, it is unique."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/net').readlink()}"
    except OSError:
        return secrets.token_hex(16)


def gpu_id(device: torch.device | None) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device else None


class _End:
    _memory: Tensor

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sockets: list[socket.socket] = []
        self._turn = 0

    def close(self) -> None:
        for each in self._sockets:
            each.close()

    def _next_slot(self) -> Tensor:
        self._turn += 1
        return self._memory.view(SLOTS, -1)[self._turn % SLOTS]

    def _adopt(self, connection: socket.socket) -> socket.socket:
        self._sockets.append(connection)
        connection.settimeout(_POLL_SECONDS)
        return connection

    def _retrying(self, call: Callable[[], Result], check: Callable[[], None]) -> Result:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                return call()
            check()
        raise TransferError(f"the transfer made no progress for {self._timeout:g} s")

    def _receive(self, connection: socket.socket, check: Callable[[], None]) -> bytes:
        if not (message := self._retrying(lambda: connection.recv(4096), check)):
            raise TransferError(_DROPPED_OUT)
        return message


class Writer(_End):
    """`ticket` names a socket, and holds the secret that each of the `readers` must show there."""

    def __init__(self, ticket: list[str], readers: int, slot_bytes: int, device: torch.device, timeout: float) -> None:
        super().__init__(timeout)
        self._ticket, self._count = ticket, readers
        self._readers: list[socket.socket] = []
        self._size, self._device = SLOTS * slot_bytes, device

    def connect(self, check: Callable[[], None]) -> None:
        if not self._count:
            self._memory = allocate(self._size, self._device)
            return
        name, secret = self._ticket
        files = [_anonymous_file()] if self._device == HOST else []
        try:
            for file in files:
                os.ftruncate(file, self._size)
            self._memory = _mapped(files[0]) if files else allocate(self._size, self._device)
            with self._adopt(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) as listener:
                listener.bind(f"\0relax-dcs-{name}")
                listener.listen(self._count)
                while len(self._readers) < self._count:
                    reader = self._adopt(self._retrying(listener.accept, check)[0])
                    if not hmac.compare_digest(self._receive(reader, check), secret.encode()):
                        reader.close()
                        continue
                    socket.send_fds(reader, [json.dumps(None if files else _export(self._memory)).encode()], files)
                    self._readers.append(reader)
        finally:
            for file in files:
                os.close(file)

    def claim(self, check: Callable[[], None]) -> Tensor:
        """The next slot, once every reader is done with what it held."""
        for reader in self._readers if self._turn >= SLOTS else ():
            self._receive(reader, check)
        return self._next_slot()

    def post(self, header: Header) -> None:
        """Hand the readers the oldest claimed slot that they have not been given."""
        synchronize(self._memory)
        for reader in self._readers:
            reader.send(_HEADER.pack(*header))


class Reader(_End):
    def __init__(self, ticket: list[str], device: torch.device, timeout: float) -> None:
        super().__init__(timeout)
        self._ticket, self._device = ticket, device
        self._writer = self._adopt(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))

    def connect(self, check: Callable[[], None]) -> None:
        name, secret = self._ticket

        def reach() -> None:
            try:
                self._writer.connect(f"\0relax-dcs-{name}")
            except (ConnectionRefusedError, BlockingIOError):
                time.sleep(0.005)
                raise TimeoutError from None

        self._retrying(reach, check)
        self._writer.send(secret.encode())
        message, files, *_ = self._retrying(lambda: socket.recv_fds(self._writer, 4096, 1), check)
        if not message:
            raise TransferError(_DROPPED_OUT)
        try:
            self._memory = _mapped(files[0]) if files else _import(json.loads(message), self._device)
        finally:
            for file in files:
                os.close(file)

    def take(self, check: Callable[[], None]) -> tuple[Header, Tensor]:
        """The next slot. The one before it goes back to the writer."""
        if self._turn:
            synchronize(self._memory)
            with suppress(ConnectionError):  # A writer that has closed may have left buckets to read.
                self._writer.send(b"\0")
        return Header(*_HEADER.unpack(self._receive(self._writer, check))), self._next_slot()


def _anonymous_file() -> int:
    """Unlike /dev/shm, it has no size limit of its own. Conda's Python has no `os.memfd_create`."""
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(b"relax-dcs", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return int(file)


def _mapped(file: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)


def _export(memory: Tensor) -> list[Any]:
    """A CUDA IPC handle, without the device's index, which may differ between processes."""
    storage: Any = memory.untyped_storage()
    return [field.hex() if isinstance(field, bytes) else field for field in storage._share_cuda_()[1:]]


def _import(handle: list[Any], device: torch.device) -> Tensor:
    fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in handle]
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *fields)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
