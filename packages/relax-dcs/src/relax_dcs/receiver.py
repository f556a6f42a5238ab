"""The side of weight sync that serves the model."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from relax_dcs.channel import Channel
from relax_dcs.client import Address, Client
from relax_dcs.errors import DcsError, TransferError
from relax_dcs.frames import receive_snapshot
from relax_dcs.membership import Membership
from relax_dcs.snapshot import Blocks, unpack

logger = logging.getLogger(__name__)


class Receiver(AbstractContextManager["Receiver"]):
    """Calls `apply(version, named_tensors)` from its own thread, once a whole version has matched its checksum.

    The tensors are on `device`. They are valid only during the call: copy them, and do not modify them.
    A receiver replaces any earlier one with the same `name`.
    """

    def __init__(
        self,
        address: Address | str,
        name: str,
        apply: Callable[[int, Iterable[tuple[str, Tensor]]], object],
        *,
        timeout: float = 120.0,
        device: torch.device | str = "cpu",
    ) -> None:
        self._apply = apply
        self._device = self._gpu = torch.device(device)
        if torch.cuda.is_available() and (self._device.type != "cuda" or self._device.index is None):
            # The current device is per thread, so read it here, but only if that does not initialise CUDA.
            self._gpu = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
            self._device = self._gpu if self._device.type == "cuda" else self._device
        self._staged = Blocks()
        self._channel: Channel | None = None
        self._member = Membership(Client(address, timeout), name, "receiver")
        self._thread = threading.Thread(target=self._run, name=f"dcs-receiver-{name}", daemon=True)
        self._thread.start()

    @property
    def version(self) -> int | None:
        """The last version applied."""
        return self._member.version

    @property
    def error(self) -> DcsError | None:
        """Why this receiver will get no more versions: it was evicted or replaced, or lost the coordinator."""
        return self._member.error

    def wait_for(self, version: int, *, timeout: float | None = None) -> None:
        """Return once `version` or a higher one is applied. Raises `error` if that is set first."""
        if not self._member.wait_until(lambda: self.version is not None and self.version >= version, timeout):
            raise DcsError(f"'{self._member.name}' did not get weight version {version} within {timeout:g} s.")

    def close(self, *, wait: bool = True) -> None:
        """Unregister. With `wait`, also wait up to the time-out for a running `apply` to return."""
        self._member.close()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join(self._member.client.timeout)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        member = self._member
        try:
            while True:
                with member.changed:
                    member.changed.wait_for(lambda: member.inbox or not member.active)
                    if not member.active:
                        return
                    message = member.inbox.pop(0)
                if message["kind"] == "invite":
                    kind, cause = self._handle_invite(message)
                    if member.active:
                        member.send([message["from"]], kind=kind, attempt=message["attempt"], cause=cause)
        except Exception as error:
            member.fail(error)
        finally:
            self._reset()

    def _handle_invite(self, invite: dict[str, Any]) -> tuple[str, str]:
        """Receive and apply one broadcast. Returns the kind of outcome and its cause."""
        member = self._member
        try:
            version, tensors = unpack(self._receive(invite), self._staged)
        except (RuntimeError, ValueError, LookupError, MemoryError) as error:
            logger.info("'%s' got no weights from the sender and keeps its own: %s", member.name, error)
            self._reset()
            return "retry", str(error)[:500]
        member.check()
        try:
            moved = ((name, tensor.to(self._device)) for name, tensor in tensors)
            self._apply(version, tensors if self._device.type == "cpu" else moved)
        except Exception as error:
            unexpected = not isinstance(error, TimeoutError)
            logger.warning("'%s' could not apply weight version %s", member.name, version, exc_info=unexpected)
            return "failed", f"could not apply version {version} ({type(error).__name__}: {str(error)[:500]})"
        with member.changed:
            member.version = version
            member.changed.notify_all()
        return "applied", ""

    def _receive(self, invite: dict[str, Any]) -> bytes:
        member = self._member

        def check() -> None:
            member.check()
            if reason := member.lost_reason(invite["from"]):
                raise TransferError(f"the sender {reason}")
            with member.changed:
                if any(message["attempt"] == invite["attempt"] for message in member.inbox):
                    raise TransferError("the sender cancelled the transfer")

        check()
        if self._channel is None or self._channel.key != invite["group"]:
            if self._channel:
                self._channel.close()
            rank, size = invite["peers"].index(member.id) + 1, len(invite["peers"]) + 1
            self._channel = Channel(member.client, invite["group"], rank, size, invite["backend"], self._gpu)
        self._channel.connect(check)
        return receive_snapshot(self._channel, self._staged, check)

    def _reset(self) -> None:
        if self._channel:
            self._channel.close()
        # Use new buffers, because an abandoned transfer may still write into the old ones.
        self._channel, self._staged = None, Blocks()
