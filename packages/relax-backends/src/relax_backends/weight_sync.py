"""Weight sync between processes, over `relax_dcs`."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from relax_core import NamedTensors, RunError, ServiceLostError, WeightReceiver, on_device
from relax_dcs import Address, DcsError, Receiver, Sender, Shards, SyncError

Stream = Callable[[], Iterable[tuple[str, Tensor | Shards]]]
Copy = Literal["first", "afterwards", "never"]
"""When a rank copies its shards to host memory. Without a copy, a late joiner is served from the live ones."""


class DcsSync:
    """The sending or the receiving end of a `WeightSync`. Every trainer rank publishes its own shards."""

    def __init__(self, address: Address, *, timeout: float = 120.0, **sender_options: Any) -> None:
        self._address, self._timeout, self._sender_options = address, timeout, sender_options
        self._sender: Sender | None = None
        self._receivers: dict[str, Receiver] = {}

    def subscribe(
        self,
        name: str,
        receiver: WeightReceiver,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        """Send `receiver` the last published version, if any, and all later ones. Its updates run on `loop`."""
        update_loop = loop or asyncio.get_running_loop()
        # An update also waits for any frozen peer, which only the sender can tell apart. So its time-out comes first.
        limit = 3 * self._timeout

        def apply(version: int, tensors: NamedTensors) -> None:
            update = asyncio.run_coroutine_threadsafe(receiver.update_weights(version, tensors), update_loop)
            try:
                update.result(limit)
            except TimeoutError:
                if update.done():
                    raise
                raise TimeoutError(f"the update took more than {limit:g} s") from None

        earlier = self._receivers.get(name)
        # A stream holds the process's one device thread, so two that must advance together would deadlock.
        stream = self._receivers.keys() <= {name}
        with _as_run_errors():
            self._receivers[name] = Receiver(
                self._address, name, apply, timeout=self._timeout, device=device, stream=stream
            )
        if earlier:
            # Waiting could deadlock: its last update may need the event loop that this call blocks.
            earlier.close(wait=False)

    async def publish(self, version: int, stream: Stream, copy: Copy = "first") -> None:
        with _as_run_errors():
            sender = await on_device(self._start, version, stream, copy)
            try:
                # Wait on another thread, since a receiver in this process needs the device thread to apply them.
                await asyncio.to_thread(sender.finish)
            finally:
                if copy == "afterwards":
                    await on_device(sender.keep)

    def check(self) -> None:
        """Raise if a subscribed receiver will get no more versions."""
        errors = {name: receiver.error for name, receiver in list(self._receivers.items()) if receiver.error}
        if errors:
            raise ServiceLostError(" ".join(map(str, errors.values())), names=tuple(errors))

    async def close(self) -> None:
        ends: list[Sender | Receiver | None] = [*self._receivers.values(), self._sender]
        self._receivers, self._sender = {}, None
        await asyncio.gather(*(asyncio.to_thread(end.close) for end in ends if end))

    def _start(self, version: int, stream: Stream, copy: Copy) -> Sender:
        self._sender = sender = self._sender or Sender(self._address, timeout=self._timeout, **self._sender_options)
        sender.start(version, stream(), copy=copy == "first")
        return sender


@contextmanager
def _as_run_errors() -> Iterator[None]:
    try:
        yield
    except SyncError as error:
        raise ServiceLostError(str(error), names=error.peers) from error
    except DcsError as error:
        raise RunError(str(error)) from error
