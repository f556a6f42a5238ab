"""The coordinator's record of who is there, and their mail."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from relax_dcs.errors import RemovedError

_REMEMBERED_REMOVALS = 1024


@dataclass
class _Peer:
    name: str
    role: str
    heard: float = field(default_factory=time.monotonic)
    version: int | None = None
    connected: bool = True
    mail: list[Any] = field(default_factory=list)
    delivered: int = 0


class Registry:
    """A peer is known by a random id, so that a restarted one is never taken for its namesake."""

    def __init__(self, heartbeat_timeout: float) -> None:
        self._heartbeat_timeout = heartbeat_timeout
        self._changed = threading.Condition()
        self._peers: dict[str, _Peer] = {}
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
            self._peers[key] = _Peer(name, role)
            self._announce()
            return key

    def heartbeat(self, peer: str, version: int | None, revision: int, delivered: int) -> dict[str, Any]:
        """A long poll: answers early with mail past the first `delivered`, or a topology newer than `revision`."""
        with self._changed:
            entry = self._hear(peer, version)
            del entry.mail[: delivered - entry.delivered]
            entry.delivered = delivered
            self._changed.wait_for(
                lambda: entry.mail or self._revision != revision, min(0.5, self._heartbeat_timeout / 4)
            )
            return {"mail": list(self._find(peer).mail), "topology": self.topology()}

    def send(self, peer: str, version: int | None, to: list[str], message: dict[str, Any]) -> None:
        with self._changed:
            self._hear(peer, version)
            for key in to:
                if key in self._peers:
                    self._peers[key].mail.append({**message, "from": peer})
            self._changed.notify_all()

    def evict(self, peer: str, target: str, reason: str) -> None:
        with self._changed:
            self._find(peer)
            self._remove(target, reason)

    def leave(self, peer: str) -> None:
        with self._changed:
            self._remove(peer, "it closed")

    def disconnect(self, peer: str) -> None:
        """The connection that carried this peer's heartbeats has ended."""
        with self._changed:
            if peer in self._peers:
                self._peers[peer].connected = False
                self._announce()

    def topology(self) -> dict[str, Any]:
        with self._changed:
            peers = [self._describe(key, peer) for key, peer in self._peers.items()]
            return {"revision": self._revision, "peers": peers}

    def _describe(self, key: str, peer: _Peer) -> dict[str, Any]:
        silence = time.monotonic() - peer.heard
        lost = None
        if not peer.connected:
            lost = "lost its connection"
        elif silence > self._heartbeat_timeout:
            lost = f"sent no heartbeat for {self._heartbeat_timeout:g} s"
        identity = {"id": key, "name": peer.name, "role": peer.role}
        return {**identity, "version": peer.version, "seconds_since_heartbeat": silence, "lost": lost}

    def _find(self, key: str) -> _Peer:
        if key not in self._peers:
            raise RemovedError(self._removed.get(key, "The weight-sync coordinator does not know this peer."))
        return self._peers[key]

    def _hear(self, key: str, version: int | None) -> _Peer:
        peer = self._find(key)
        peer.heard, peer.version, peer.connected = time.monotonic(), version, True
        return peer

    def _remove(self, key: str, reason: str) -> None:
        if peer := self._peers.pop(key, None):
            self._removed[key] = f"'{peer.name}' was removed from weight sync: {reason}."
            if len(self._removed) > _REMEMBERED_REMOVALS:
                del self._removed[next(iter(self._removed))]
            self._announce()

    def _announce(self) -> None:
        self._revision += 1
        self._changed.notify_all()
