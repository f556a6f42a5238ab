"""The coordinator's table of peers, with a message queue for each."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from relax_dcs.errors import RemovedError

_MAX_REMOVALS_KEPT = 1024
_POLL_SECONDS = 0.5
_POLLS_A_SECOND = 128
"""Over all idle receivers. With more of them, each poll is held for longer."""


@dataclass
class _Entry:
    name: str
    role: str
    node: str | None
    gpu: str | None
    woken: threading.Condition
    last_told: float = 0.0
    last_seen: float = field(default_factory=time.monotonic)
    version: int | None = None
    connected: bool = True
    inbox: list[Any] = field(default_factory=list)
    delivered: int = 0


class Registry:
    """Peers have random ids, so that a restarted peer is never mistaken for an earlier one of the same name.

    A receiver hears only of senders and a message wakes only its recipient, so a peer's cost does not grow with
    their number.
    """

    def __init__(self, heartbeat_timeout: float) -> None:
        self._heartbeat_timeout = heartbeat_timeout
        self._lock = threading.RLock()
        self._peers: dict[str, _Entry] = {}
        self._removed: dict[str, str] = {}
        self._senders: dict[str, _Entry] = {}
        self._revision = self._senders_revision = 0

    def register(self, name: str, role: str, node: str | None = None, gpu: str | None = None) -> str:
        if role not in ("sender", "receiver") or not isinstance(name, str) or not name:
            raise ValueError("a peer needs a name, and the role 'sender' or 'receiver'")
        with self._lock:
            for key, other in list(self._peers.items()):
                if (other.name, other.role) == (name, role):
                    self._remove(key, f"a newer {role} of that name took its place")
            key = secrets.token_hex(8)
            self._peers[key] = entry = _Entry(name, role, node, gpu, threading.Condition(self._lock))
            if role == "sender":
                self._senders[key] = entry
            self._topology_changed(entry)
            return key

    def heartbeat(
        self, peer: str, version: int | None, revision: int, delivered: int, patience: float
    ) -> dict[str, Any]:
        """A long poll. Returns early if there are more than `delivered` messages, or the topology has changed."""
        with self._lock:
            entry = self._touch(peer, version)
            del entry.inbox[: delivered - entry.delivered]
            entry.delivered, is_sender = delivered, entry.role == "sender"

            def is_behind() -> bool:
                return revision < (self._revision if is_sender else self._senders_revision)

            seconds = max(_POLL_SECONDS, 0 if is_sender else min(len(self._peers) / _POLLS_A_SECOND, patience))
            entry.woken.wait_for(
                lambda: entry.inbox or is_behind() or peer not in self._peers,
                min(seconds, self._heartbeat_timeout / 4),
            )
            inbox, topology = list(self._find(peer).inbox), None
            # Silence changes no revision, so the topology is also sent from time to time.
            if is_behind() or not inbox or time.monotonic() - entry.last_told > _POLL_SECONDS:
                entry.last_told, topology = time.monotonic(), self._view(self._peers if is_sender else self._senders)
            return {"inbox": inbox, "topology": topology}

    def send(self, peer: str, version: int | None, to: dict[str, dict[str, Any]], message: dict[str, Any]) -> None:
        with self._lock:
            self._touch(peer, version)
            for key, own in dict(to).items():
                if entry := self._peers.get(key):
                    entry.inbox.append({**message, **own, "from": peer})
                    entry.woken.notify_all()

    def evict(self, peer: str, target: str, reason: str) -> None:
        with self._lock:
            self._find(peer)
            self._remove(target, reason)

    def leave(self, peer: str) -> None:
        with self._lock:
            self._remove(peer, "it closed")

    def disconnect(self, peer: str) -> None:
        """Marks a peer as lost, because the connection that carried its heartbeats has closed."""
        with self._lock:
            if peer in self._peers:
                self._peers[peer].connected = False
                self._topology_changed(self._peers[peer])

    def topology(self) -> dict[str, Any]:
        with self._lock:
            return self._view(self._peers)

    def _view(self, peers: dict[str, _Entry]) -> dict[str, Any]:
        return {"revision": self._revision, "peers": [self._describe(key, peer) for key, peer in peers.items()]}

    def _describe(self, key: str, peer: _Entry) -> dict[str, Any]:
        silence = time.monotonic() - peer.last_seen
        lost = None
        if not peer.connected:
            lost = "lost its connection"
        elif silence > self._heartbeat_timeout:
            lost = f"sent no heartbeat for {self._heartbeat_timeout:g} s"
        identity = {"id": key, "name": peer.name, "role": peer.role, "node": peer.node, "gpu": peer.gpu}
        return {**identity, "version": peer.version, "seconds_since_heartbeat": silence, "lost": lost}

    def _find(self, key: str) -> _Entry:
        if key not in self._peers:
            raise RemovedError(self._removed.get(key, "The weight-sync coordinator does not know this peer."))
        return self._peers[key]

    def _touch(self, key: str, version: int | None) -> _Entry:
        peer = self._find(key)
        peer.last_seen, peer.version, peer.connected = time.monotonic(), version, True
        return peer

    def _remove(self, key: str, reason: str) -> None:
        if peer := self._peers.pop(key, None):
            self._removed[key] = f"'{peer.name}' was removed from weight sync: {reason}."
            if len(self._removed) > _MAX_REMOVALS_KEPT:
                del self._removed[next(iter(self._removed))]
            self._senders.pop(key, None)
            self._topology_changed(peer)

    def _topology_changed(self, subject: _Entry) -> None:
        self._revision += 1
        if subject.role == "sender":
            self._senders_revision = self._revision
        for entry in (subject, *(self._peers if subject.role == "sender" else self._senders).values()):
            entry.woken.notify_all()
