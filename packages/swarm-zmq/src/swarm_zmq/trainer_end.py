"""The end that listens, and answers states with actions."""

import time
from collections.abc import Sequence
from typing import Self

import zmq
from numpy.typing import ArrayLike

from swarm_zmq.errors import ProtocolError
from swarm_zmq.handshake import ACK
from swarm_zmq.sockets import LOOPBACK, MORE, Sockets
from swarm_zmq.world import Event, World


class TrainerEnd:
    """Serves one simulator, a world, at each port. Port 0 takes any free one. For use by one thread at a time."""

    def __init__(self, ports: Sequence[int], *, host: str = LOOPBACK, timeout: float = 600.0) -> None:
        self._sockets = Sockets(ports, host, timeout, listen=True)
        self.worlds = tuple(World(index, endpoint) for index, endpoint in enumerate(self._sockets.endpoints))
        self.ports = tuple(int(world.endpoint.rpartition(":")[2]) for world in self.worlds)

    def receive(self, wait: float | None = None) -> list[Event]:
        """At most one event from each world that has news, or none after `wait` seconds (by default, the timeout).

        Raises `PeerTimeout` once any world has been silent for the timeout, and `ProtocolError` for a bad message.
        Either closes this end.
        """
        return self._sockets.gather(self._hear, wait)

    def reply(self, world: int, actions: ArrayLike | None = None) -> None:
        """Answer a state with [robots, 3] actions. An episode's end is answered `ok`, whatever is given.

        Never waits. If the actions are refused, the world still awaits its reply.
        """
        self._sockets.require_open()
        asker = self.worlds[world]
        self._send(asker, asker.answer(actions))

    def silence(self, world: int) -> float:
        """Seconds for which this world's next message has been due. 0 if it awaits a reply or has finished."""
        now = time.monotonic()
        return now - self._sockets.due_since.get(self.worlds[world].index, now)

    def close(self) -> None:
        """The ports are free when this returns."""
        self._sockets.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hear(self, index: int, message: list[zmq.Frame]) -> Event | None:
        world, peer, frames = self.worlds[index], message[0].bytes, message[2:]
        if not frames or len(message[1]):
            raise ProtocolError("a message lacks the empty frame that a REQ socket puts first")
        if peer != world.peer and world.is_stray(peer, frames):
            return None
        event = world.hear(peer, frames)
        if world.awaits_reply or world.finished:
            self._sockets.due_since.pop(index, None)
        else:
            self._send(world, ACK)
        return event

    def _send(self, world: World, frame: bytes) -> None:
        send = self._sockets.each[world.index].send
        send(world.peer, MORE)
        send(b"", MORE)
        send(frame)
        self._sockets.expect(world.index)
