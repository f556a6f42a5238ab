"""The end that listens, and answers states with actions."""

import time
from collections.abc import Sequence
from typing import Self

from numpy.typing import ArrayLike

from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import Bytes
from swarm_zmq.handshake import ACK
from swarm_zmq.sockets import LOOPBACK, MORE, NOT_DUE, Sockets
from swarm_zmq.world import Event, EventKind, World


class TrainerEnd:
    """Serves one simulator, a world, at each port. Port 0 takes any free one. For use by one thread at a time."""

    def __init__(self, ports: Sequence[int], *, host: str = LOOPBACK, timeout: float = 600.0) -> None:
        self._sockets = Sockets(ports, host, timeout, listen=True)
        self.worlds = tuple(World(index, endpoint) for index, endpoint in enumerate(self._sockets.endpoints))
        self.ports = tuple(int(world.endpoint.rpartition(":")[2]) for world in self.worlds)
        self._has_missed = False

    def receive(self, wait: float | None = None) -> list[Event]:
        """At most one event from each world that has news, or none after `wait` seconds (by default, the timeout).

        Raises `PeerTimeout` once some world is silent and no other is running, and `ProtocolError` for a bad message.
        Either closes this end.
        """
        if self._has_missed and not self._sockets.closed:  # The last running world may have finished since.
            self._require_a_running_world()
        return self._sockets.gather(self._hear, self._miss, wait)

    def reply(self, world: int, actions: ArrayLike | None = None) -> None:
        """Answer a state with [robots, 3] actions. An episode's end is answered `ok`, whatever is given.

        Never waits. If the actions are refused, the world still awaits its reply.
        """
        if self._sockets.closed:
            raise self._sockets.closed_error()
        asker = self.worlds[world]
        self._send(asker, asker.answer(actions))

    def close(self) -> None:
        """The ports are free when this returns."""
        self._sockets.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hear(self, index: int, peer: bytes, frames: list[Bytes]) -> Event | None:
        world = self.worlds[index]
        if len(frames.pop(0)) or not frames:
            raise ProtocolError("a message lacks the empty frame that a REQ socket puts first")
        if peer != world.peer and world.is_stray(peer, frames):
            return None
        event = world.hear(peer, frames)
        if world.awaits_reply or world.finished:
            self._sockets.due_since[index] = NOT_DUE
        else:
            self._send(world, ACK)
        return event

    def _miss(self, overdue: list[int]) -> list[Event]:
        self._has_missed = True
        for index in overdue:
            self.worlds[index].silent = True
        self._require_a_running_world()
        return [Event(index, EventKind.SILENCE) for index in overdue]

    def _require_a_running_world(self) -> None:
        if all(world.silent or world.finished for world in self.worlds) and (
            silent := [world.index for world in self.worlds if world.silent]
        ):
            self._sockets.time_out(silent)

    def _send(self, world: World, frame: bytes) -> None:
        send = self._sockets.senders[world.index]
        send(world.peer, MORE)
        send(b"", MORE)
        send(frame)
        self._sockets.due_since[world.index] = time.monotonic()
