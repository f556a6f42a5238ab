"""The simulator's side of the ARGoS protocol: it connects, sends states and receives actions."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import zmq

from swarm_zmq.codec import EXPERIMENT_END, Codec, State
from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import Array, Bytes
from swarm_zmq.handshake import Handshake, Outline, encode_outline
from swarm_zmq.sockets import LOOPBACK, MORE, NOT_WAITING, Sockets


class Reply(NamedTuple):
    world: int
    actions: Array | None
    """[robots, 3], or None in answer to an episode's end."""


class _Request(NamedTuple):
    frames: list[bytes]
    is_state: bool = False
    wants_actions: bool = False


class SimulatorEnd(AbstractContextManager["SimulatorEnd"]):
    """Acts as one simulator (a world) on each port. Not thread-safe.

    The handshake, and the prisms' `outline` if one is given, are sent automatically before the first state.
    """

    def __init__(
        self,
        ports: Sequence[int],
        handshake: Handshake,
        *,
        outline: Outline = (),
        host: str = LOOPBACK,
        timeout: float = 600.0,
    ) -> None:
        self._codec = Codec(handshake)
        preamble = [handshake.encode(), *(encode_outline(handshake.prisms or 0, outline) if len(outline) else ())]
        self._sockets = Sockets(ports, host, timeout, listen=False)
        self._unanswered = [deque(_Request([frame]) for frame in preamble) for _ in ports]
        self._finished = [False] * len(ports)
        for world in range(len(ports)):
            self._send_next(world)

    def blank_state(self) -> State:
        """Zeros of the right shapes, to fill in."""
        return self._codec.blank_state()

    def send(self, world: int, state: State) -> None:
        """Does not block. The state is copied, so its arrays may be reused."""
        self._require_turn(world)
        self._queue(world, _Request(self._codec.encode_state(state), True, not state.episode_done))

    def receive(self, wait: float | None = None) -> list[Reply]:
        """The replies that have arrived, or an empty list after `wait` seconds (by default, the timeout).

        Raises `PeerTimeout` once any reply is later than the timeout, and `ProtocolError` for a bad one. Either closes
        this end.
        """
        return self._sockets.receive(self._on_message, self._sockets.raise_timeout, wait)

    def finish(self, world: int) -> None:
        """End this world's experiment. There is no reply. If the handshake is pending, a later `receive` sends it."""
        self._require_turn(world)
        self._finished[world] = True
        self._queue(world, _Request([EXPERIMENT_END]))

    def close(self) -> None:
        """Waits at most a second for unsent messages."""
        self._sockets.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_turn(self, world: int) -> None:
        self._sockets.check_open()
        if not 0 <= world < len(self._finished):
            raise IndexError(f"there is no world {world} among {len(self._finished)}")
        if self._finished[world]:
            raise RuntimeError(f"world {world} has finished")
        if self._unanswered[world] and self._unanswered[world][-1].is_state:
            raise RuntimeError(f"world {world} has yet to receive the reply to its last state")

    def _queue(self, world: int, request: _Request) -> None:
        self._unanswered[world].append(request)
        if len(self._unanswered[world]) == 1:
            self._send_next(world)

    def _send_next(self, world: int) -> None:
        *frames, last = self._unanswered[world][0].frames
        send = self._sockets.senders[world]
        with suppress(zmq.Again):  # ZeroMQ has dropped this trainer. The timeout will report that.
            for frame in frames:
                send(frame, MORE)
            send(last)
        if last is not EXPERIMENT_END:
            self._sockets.waiting_since[world] = time.monotonic()

    def _on_message(self, world: int, _peer: bytes, frames: list[Bytes]) -> Reply | None:
        self._sockets.waiting_since[world] = NOT_WAITING
        request = self._unanswered[world].popleft()
        if len(frames) != 1:
            raise ProtocolError(f"a reply has {len(frames)} frames, expected 1")
        if self._unanswered[world]:
            self._send_next(world)
        if not request.is_state:
            return None
        return Reply(world, self._codec.decode_actions(frames[0]) if request.wants_actions else None)
