"""The trainer's side of the ARGoS protocol: it listens, and answers states with actions."""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

from numpy.typing import ArrayLike

from swarm_zmq.codec import STATUS
from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import Bytes
from swarm_zmq.handshake import ACK
from swarm_zmq.sockets import LOOPBACK, MORE, NOT_WAITING, Sockets
from swarm_zmq.world import Event, EventKind, World

logger = logging.getLogger(__name__)


class TrainerEnd(AbstractContextManager["TrainerEnd"]):
    """Serves one simulator (a world) on each port. Port 0 picks a free port. Not thread-safe."""

    def __init__(self, ports: Sequence[int], *, host: str = LOOPBACK, timeout: float = 600.0) -> None:
        self._sockets = Sockets(ports, host, timeout, listen=True)
        self.worlds = tuple(World(index, endpoint) for index, endpoint in enumerate(self._sockets.endpoints))
        self.ports = tuple(int(world.endpoint.rpartition(":")[2]) for world in self.worlds)
        self._any_timed_out = False

    def receive(self, wait: float | None = None) -> list[Event]:
        """At most one event per world, or an empty list after `wait` seconds (by default, the timeout).

        Raises `PeerTimeout` once some world is silent and no other is running, and `ProtocolError` for a bad message.
        Either closes this end.
        """
        if self._any_timed_out and not self._sockets.closed:  # The last running world may have finished since.
            self._require_a_running_world()
        return self._sockets.receive(self._on_message, self._on_timeout, wait)

    def reply(self, world: int, actions: ArrayLike | None = None) -> None:
        """Answer a state with [robots, 3] actions. An episode's end is answered `ok`, whatever is given.

        Does not block. If the actions are invalid, the world still awaits its reply.
        """
        self._sockets.check_open()
        self._send(self.worlds[world], self.worlds[world].encode_reply(actions))

    def close(self) -> None:
        """The ports are free when this returns."""
        self._sockets.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_message(self, index: int, peer: bytes, frames: list[Bytes]) -> Event | None:
        world = self.worlds[index]
        if len(frames.pop(0)) or not frames:
            raise ProtocolError("a message lacks the empty frame that a REQ socket puts first")
        # Only a handshake can take over a port, so a state or status from another peer is from a replaced simulator.
        if peer != world.peer and world.handshake and (len(frames) > 1 or len(frames[0]) == STATUS.size):
            logger.warning("%s: ignored a message from a simulator that has been replaced", world.endpoint)
            return None
        event = world.on_message(peer, frames)
        if world.awaits_reply or world.finished:
            self._sockets.waiting_since[index] = NOT_WAITING
        else:
            self._send(world, ACK)
        return event

    def _on_timeout(self, overdue: list[int]) -> list[Event]:
        self._any_timed_out = True
        for index in overdue:
            self.worlds[index].silent = True
        self._require_a_running_world()
        return [Event(index, EventKind.SILENCE) for index in overdue]

    def _require_a_running_world(self) -> None:
        if all(world.silent or world.finished for world in self.worlds) and (
            silent := [world.index for world in self.worlds if world.silent]
        ):
            self._sockets.raise_timeout(silent)

    def _send(self, world: World, frame: bytes) -> None:
        send = self._sockets.senders[world.index]
        send(world.peer, MORE)
        send(b"", MORE)
        send(frame)
        self._sockets.waiting_since[world.index] = time.monotonic()
