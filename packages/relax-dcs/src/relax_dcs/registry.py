"""The coordinator's table of peers, with a message queue for each."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from relax_dcs.errors import RemovedError

_MAX_REMOVALS_KEPT = 1024


@dataclass
class _Entry:
    name: str
    role: str
    last_seen: float = field(default_factory=time.monotonic)
    version: int | None = None
    connected: bool = True
    inbox: list[Any] = field(default_factory=list)
    delivered: int = 0


class Registry:
    """Peers have random ids, so that a restarted peer is never mistaken for an earlier one of the same name."""

    def __init__(self, heartbeat_timeout: float) -> None:
        self._heartbeat_timeout = heartbeat_timeout
        self._changed = threading.Condition()
        self._peers: dict[str, _Entry] = {}
        self._removed: dict[str, str] = {}
        self._revision = 0

    def register(self, name: str, role: str) -> str:
        if role not in ("sender", "receiver") or not isinstance(name, str) or not name:
            raise ValueError("a peer needs a name, and the role 'sender' or 'receiver'")
        with self._changed:
            for key, other in list(self._peers.items()):
                if (other.name, other.role) == (name, role):
                    self._remove(key, f"a newer {role} of that name took its place")
            key = secrets.token_hex(8)
            self._peers[key] = _Entry(name, role)
            self._topology_changed()
            return key

    def heartbeat(self, peer: str, version: int | None, revision: int, delivered: int) -> dict[str, Any]:
        """A long poll. Returns early if there are more than `delivered` messages, or the topology has changed."""
        with self._changed:
            entry = self._touch(peer, version)
            del entry.inbox[: delivered - entry.delivered]
            entry.delivered = delivered
            self._changed.wait_for(
                lambda: entry.inbox or self._revision != revision, min(0.5, self._heartbeat_timeout / 4)
            )
            return {"inbox": list(self._find(peer).inbox), "topology": self.topology()}

    def send(self, peer: str, version: int | None, to: list[str], message: dict[str, Any]) -> None:
        with self._changed:
            self._touch(peer, version)
            for key in to:
                if key in self._peers:
                    self._peers[key].inbox.append({**message, "from": peer})
            self._changed.notify_all()

    def evict(self, peer: str, target: str, reason: str) -> None:
        with self._changed:
            self._find(peer)
            self._remove(target, reason)

    def leave(self, peer: str) -> None:
        with self._changed:
            self._remove(peer, "it closed")

    def disconnect(self, peer: str) -> None:
        """Marks a peer as lost, because the connection that carried its heartbeats has closed."""
        with self._changed:
            if peer in self._peers:
                self._peers[peer].connected = False
                self._topology_changed()

    def topology(self) -> dict[str, Any]:
        with self._changed:
            peers = [self._describe(key, peer) for key, peer in self._peers.items()]
            return {"revision": self._revision, "peers": peers}

    def _describe(self, key: str, peer: _Entry) -> dict[str, Any]:
        silence = time.monotonic() - peer.last_seen
        lost = None
        if not peer.connected:
            lost = "lost its connection"
        elif silence > self._heartbeat_timeout:
            lost = f"sent no heartbeat for {self._heartbeat_timeout:g} s"
        identity = {"id": key, "name": peer.name, "role": peer.role}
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
            self._topology_changed()

    def _topology_changed(self) -> None:
        self._revision += 1
        self._changed.notify_all()
