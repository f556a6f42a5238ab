"""The end that serves the model."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

from relax_dcs.channel import Channel
from relax_dcs.client import Address, Client
from relax_dcs.errors import DcsError, TransferError
from relax_dcs.frames import receive_snapshot
from relax_dcs.member import Member
from relax_dcs.snapshot import Blocks, unpack

logger = logging.getLogger(__name__)


class Receiver:
    """Calls `apply(version, named_tensors)` from its own thread, once a whole version has matched its checksum.

    The tensors are on `device`. They are lent for the call: copy them, and neither keep nor change them.
    A receiver takes over from any earlier one of the same `name`.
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
            # Read here, as each thread has its own current device. Asking before CUDA is in use would start it.
            self._gpu = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
        self._staged = Blocks()
        self._channel: Channel | None = None
        self._member = Member(Client(address, timeout), name, "receiver")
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
        """Leave. With `wait`, also lets an `apply` that is under way return, for at most the time-out."""
        self._member.close()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join(self._member.client.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        member = self._member
        try:
            while True:
                with member.changed:
                    member.changed.wait_for(lambda: member.mail or not member.active)
                    if not member.active:
                        return
                    message = member.mail.pop(0)
                if message["kind"] == "invite":
                    kind, cause = self._attend(message)
                    if member.active:
                        member.send([message["from"]], kind=kind, round=message["round"], cause=cause)
        except Exception as error:
            member.fail(error if isinstance(error, DcsError) else DcsError(f"'{member.name}' broke: {error!r}"))
        finally:
            self._reset()

    def _attend(self, invite: dict[str, Any]) -> tuple[str, str]:
        """Take part in a round, and return the outcome and its cause."""
        try:
            version, tensors = unpack(self._receive(invite), self._staged)
        except (RuntimeError, ValueError, LookupError, MemoryError) as error:
            logger.info("'%s' got no weights from the sender and keeps its own: %s", self._member.name, error)
            self._reset()
            return "retry", str(error)[:500]
        self._member.check()
        try:
            if self._device.type == "cpu":
                self._apply(version, tensors)
            else:
                device = self._gpu if self._device.type == "cuda" else self._device
                self._apply(version, ((name, tensor.to(device)) for name, tensor in tensors))
        except Exception as error:
            logger.warning(
                "'%s' could not apply weight version %s",
                self._member.name,
                version,
                exc_info=not isinstance(error, TimeoutError),
            )
            return "failed", f"could not apply version {version} ({type(error).__name__}: {str(error)[:500]})"
        with self._member.changed:
            self._member.version = version
            self._member.changed.notify_all()
        return "applied", ""

    def _receive(self, invite: dict[str, Any]) -> bytes:
        member = self._member

        def check() -> None:
            member.check()
            if absence := member.absence(invite["from"]):
                raise TransferError(f"the sender {absence}")
            with member.changed:
                if any(message["round"] == invite["round"] for message in member.mail):
                    raise TransferError("the sender called the transfer off")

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
        # New buffers, because an abandoned transfer may yet write into the old ones.
        self._channel, self._staged = None, Blocks()
