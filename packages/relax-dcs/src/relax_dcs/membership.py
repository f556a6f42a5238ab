"""A peer's registration with the coordinator, kept alive by heartbeats."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from relax_dcs.client import Client
from relax_dcs.errors import DcsError, RemovedError
from relax_dcs.ring import this_node

_IDLE_SECONDS = 300


class Membership:
    """Registers, then updates `peers` and `inbox` from a thread whose long polls also serve as heartbeats.

    A receiver's `peers` are only the senders.
    """

    def __init__(self, client: Client, name: str, role: str, gpu: str | None = None, node: str | None = None) -> None:
        self.client = client
        self.name, self.gpu, self.node = name, gpu, node or this_node()
        self.version: int | None = None
        self.error: DcsError | None = None
        self.closed = False
        # Guards `peers` and `inbox`, and is notified at least once a heartbeat.
        self.changed = threading.Condition()
        self.peers: dict[str, dict[str, Any]] = {}
        self.inbox: list[dict[str, Any]] = []
        self._revision = -1
        self._last_sent = time.monotonic()
        client.await_coordinator()
        self.id: str = client.call("register", name=name, role=role, node=self.node, gpu=gpu)
        self._connection, self._sending = client.connect(), threading.Lock()
        threading.Thread(target=self._send_heartbeats, name=f"dcs-heartbeat-{name}", daemon=True).start()

    @property
    def active(self) -> bool:
        return not self.closed and self.error is None

    def check(self) -> None:
        if self.error:
            raise DcsError(str(self.error)) from self.error
        if self.closed:
            raise DcsError(f"'{self.name}' has closed its weight sync.")

    def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        """False if `timeout` seconds pass first. Raises if this peer closes or fails first."""
        with self.changed:
            self.changed.wait_for(lambda: condition() or not self.active, timeout)
            if condition():
                return True
        self.check()
        return False

    def lost_reason(self, peer: str) -> str | None:
        """Why a peer is unreachable, or None if it is reachable."""
        entry = self.peers.get(peer)
        return entry["lost"] if entry else "left"

    def send(self, to: Mapping[str, Mapping[str, Any]], **message: Any) -> None:
        """`to` has each recipient's own fields."""
        arguments = {"peer": self.id, "version": self.version, "to": to, "message": message}
        with self._sending:
            # A new connection costs the coordinator a thread. It closes one that has been idle for long.
            if time.monotonic() - self._last_sent > _IDLE_SECONDS:
                self._connection.close()
            self._last_sent = time.monotonic()
            self.client.call("send", self._connection, **arguments)

    def refresh(self) -> None:
        """Update `peers` now, without waiting for the next heartbeat."""
        self._update(self.client.call("topology"), [])

    def fail(self, error: Exception) -> None:
        with self.changed:
            if self.active:
                self.error = error if isinstance(error, DcsError) else DcsError(f"'{self.name}' failed: {error!r}")
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            was_closed, self.closed = self.closed, True
            self.changed.notify_all()
        if not was_closed:
            with suppress(DcsError):
                Client(self.client.address, min(self.client.timeout, 5)).call("leave", peer=self.id)

    def _send_heartbeats(self) -> None:
        delivered, patience = 0, self.client.timeout
        failing_since = None
        with closing(self.client.connect()) as connection, closing(self._connection):
            # Continue after `close` until the coordinator confirms it: an earlier disconnect would look like a crash.
            while self.error is None:
                sent_at = time.monotonic()
                state = {"version": self.version, "revision": self._revision, "delivered": delivered}
                try:
                    reply = self.client.call("heartbeat", connection, peer=self.id, patience=patience, **state)
                except DcsError as error:
                    failing_since = failing_since or sent_at
                    expired = time.monotonic() - failing_since > self.client.timeout
                    if isinstance(error, RemovedError) or expired or self.closed:
                        self.fail(error)
                        return
                    time.sleep(0.2)
                else:
                    failing_since = None
                    delivered += len(reply["inbox"])
                    self._update(reply["topology"], reply["inbox"])

    def _update(self, topology: dict[str, Any] | None, inbox: list[dict[str, Any]]) -> None:
        with self.changed:
            if topology and topology["revision"] >= self._revision:
                self._revision = topology["revision"]
                self.peers = {peer["id"]: peer for peer in topology["peers"]}
            self.inbox += inbox
            self.changed.notify_all()
