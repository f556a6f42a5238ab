"""The side of weight sync that serves the model."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from relax_dcs.buffers import HOST
from relax_dcs.client import Address, Client
from relax_dcs.errors import DcsError, TransferError
from relax_dcs.frames import Decoder, require_room
from relax_dcs.membership import Membership
from relax_dcs.ring import SLOTS, gpu_id
from relax_dcs.route import Route

logger = logging.getLogger(__name__)


class Receiver(AbstractContextManager["Receiver"]):
    """Calls `apply(version, named_tensors)` from its own thread, once a whole version has matched its checksum.

    The tensors are on `device`. They are valid only during the call: copy them, and do not modify them.
    A receiver replaces any earlier one with the same `name`. Peers with the same `node` share memory.

    With `stream`, `apply` reads the tensors as they arrive, and each is valid only until the next. If the transfer
    fails, the iterator raises DcsError, and the caller must serve nothing until a later `apply` has read to the end.
    """

    def __init__(
        self,
        address: Address | str,
        name: str,
        apply: Callable[[int, Iterable[tuple[str, Tensor]]], object],
        *,
        timeout: float = 120.0,
        device: torch.device | str = "cpu",
        stream: bool = False,
        node: str | None = None,
    ) -> None:
        self._apply, self._stream = apply, stream
        self._device = torch.device(device)
        if self._device.type == "cuda" and self._device.index is None:
            # The current device is per thread, so read it here.
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._decoder = Decoder()
        self._route: Route | None = None
        gpu = gpu_id(self._device if self._device.type == "cuda" else None)
        self._member = Membership(Client(address, timeout), name, "receiver", gpu, node)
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
                        member.send({message["from"]: {}}, kind=kind, attempt=message["attempt"], cause=cause)
        except Exception as error:
            member.fail(error)
        finally:
            self._reset()

    def _handle_invite(self, invite: dict[str, Any]) -> tuple[str, str]:
        """Receive and apply one broadcast. Returns the kind of outcome and its cause."""
        member, version = self._member, invite["weights"]
        failures: list[Exception] = []

        def arriving() -> Iterator[tuple[str, Tensor]]:
            try:
                yield from self._receive(invite)
            except (RuntimeError, OSError, ValueError, LookupError, MemoryError) as error:
                failures.append(error)
                raise TransferError(f"The transfer of weight version {version} broke off: {error}") from error

        try:
            tensors = arriving() if self._stream else iter(list(arriving()))
            member.check()
            moved = ((name, tensor.to(self._device)) for name, tensor in tensors)
            self._apply(version, moved if self._stream or self._device != HOST else list(tensors))
            for _ in tensors:  # The other receivers need this one to read to the end.
                pass
        except Exception as error:
            if not failures:
                self._reset()
                member.check()
                unexpected = not isinstance(error, TimeoutError)
                logger.warning("'%s' could not apply weight version %s", member.name, version, exc_info=unexpected)
                return "failed", f"could not apply version {version} ({type(error).__name__}: {str(error)[:500]})"
        if failures:
            logger.info("'%s' did not get all of weight version %s: %s", member.name, version, failures[0])
            self._reset()
            return "retry", str(failures[0])[:500]
        with member.changed:
            member.version = version
            member.changed.notify_all()
        return "applied", ""

    def _receive(self, invite: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        member = self._member

        def check() -> None:
            member.check()
            if reason := member.lost_reason(invite["from"]):
                raise TransferError(f"the sender {reason}")
            with member.changed:
                if any(message["attempt"] == invite["attempt"] for message in member.inbox):
                    raise TransferError("the sender cancelled the transfer")

        check()
        if self._route is None or self._route.key != invite["route"]:
            if self._route:
                self._route.close()
            require_room(SLOTS * invite["slot_bytes"])
            device = self._device if invite["on_gpu"] else HOST
            self._route = Route(member.client, invite["route"], invite["seat"], invite["slot_bytes"], device)
        self._route.connect(check)
        return self._decoder.tensors(self._route, invite, keep=invite["keep"] or not self._stream, check=check)

    def _reset(self) -> None:
        if self._route:
            self._route.close()
        self._route = None
