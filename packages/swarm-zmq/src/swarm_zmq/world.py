"""The trainer's protocol state machine for one simulator. It holds no socket and reads no clock."""

import enum
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from swarm_zmq.codec import STATUS, Codec, State
from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import Array, Bytes, FrameFormat
from swarm_zmq.handshake import ACK, HANDSHAKE_FORMATS, PRISM_HANDSHAKE, Handshake, counts_format, vertices_format


class EventKind(enum.Enum):
    HANDSHAKE = enum.auto()
    RESTART = enum.auto()
    """A new handshake. The current episode is lost, and its pending state needs no reply."""
    OUTLINE = enum.auto()
    """The payload's vertices have arrived."""
    STATE = enum.auto()
    EPISODE_END = enum.auto()
    EXPERIMENT_END = enum.auto()
    SILENCE = enum.auto()
    """The world timed out while others are still running. Its port stays open in case the simulator returns."""


class Event(NamedTuple):
    world: int
    kind: EventKind
    state: State | None = None
    """Present for STATE and EPISODE_END, which are the two kinds that await a reply."""


# An event is made on every tick, so avoid the slow NamedTuple constructor and enum look-up.
_new_event = partial(tuple.__new__, Event)
_STATE_KINDS = (EventKind.STATE, EventKind.EPISODE_END)


class World:
    """The state of the simulator on one port. Its public attributes are read-only."""

    def __init__(self, index: int, endpoint: str) -> None:
        self.index, self.endpoint = index, endpoint
        self.handshake: Handshake | None = None
        self.outline: tuple[Array, ...] = ()  # Each prism's [vertices, 2], if the simulator sent them.
        self.awaits_reply = False
        self.finished = False  # The simulator has ended its experiment.
        self.silent = False  # It timed out, and has sent nothing since.
        self.peer = b""  # The id of the connection that sent the latest handshake.
        self._codec: Codec | None = None
        self._episode_done = False
        self._outline_frame: FrameFormat | None = None
        self._vertex_counts: Array | None = None

    def on_message(self, peer: bytes, frames: Sequence[Bytes]) -> Event | None:
        """Handles a message. The caller must acknowledge it at once, unless `awaits_reply` or `finished` is set."""
        self.silent = False
        if self._codec is None or peer != self.peer:
            return self._on_handshake(peer, frames)
        if len(frames) == 1:
            size, outline = len(frames[0]), self._outline_frame
            # An outline frame can have a handshake's size (one square does), but a restart is a new connection.
            if outline and (size == outline.size or size not in (STATUS.size, PRISM_HANDSHAKE.size)):
                return self._on_outline(outline, frames[0])
            if size in HANDSHAKE_FORMATS:
                return self._on_handshake(peer, frames)
            if STATUS.read(frames[0])[0]:
                self.finished, self.awaits_reply, self._outline_frame = True, False, None
                return Event(self.index, EventKind.EXPERIMENT_END)
        if self.finished or self.awaits_reply:
            when = "after the experiment's end" if self.finished else "before the last one was answered"
            raise ProtocolError(f"a state came {when}")
        if self._vertex_counts is not None:
            raise ProtocolError(f"the vertices frame of {self._outline_frame} is missing: a state came in its place")
        state = self._codec.decode_state(frames)
        self.awaits_reply, self._episode_done, self._outline_frame = True, state.episode_done, None
        return _new_event((self.index, _STATE_KINDS[state.episode_done], state))

    def encode_reply(self, actions: ArrayLike | None) -> bytes:
        if self._codec is None or not self.awaits_reply:
            raise RuntimeError(f"the simulator at {self.endpoint} awaits no reply")
        frame = ACK if self._episode_done else self._codec.encode_actions(actions)
        self.awaits_reply = False
        return frame

    def _on_handshake(self, peer: bytes, frames: Sequence[Bytes]) -> Event:
        if len(frames) != 1:
            raise ProtocolError(
                f"the handshake frame of 32 or 36 bytes is missing: the first message has {len(frames)} frames. "
                "A simulator left over from an earlier run must be started again"
            )
        handshake, earlier = Handshake.decode(frames[0]), self.handshake
        if changes := [
            f"{name} {getattr(handshake, name)}, expected {getattr(earlier, name)}"
            for name in ("robots", "observation_size", "obstacles", "gate", "prisms")
            if earlier and getattr(handshake, name) != getattr(earlier, name)
        ]:
            raise ProtocolError(f"the handshake frame of a restart has other sizes: {'; '.join(changes)}")
        self.handshake, self.peer, self._codec = handshake, peer, Codec(handshake)
        self.awaits_reply = self.finished = False
        self.outline, self._vertex_counts = (), None
        self._outline_frame = counts_format(handshake.prisms) if handshake.prisms else None
        return Event(self.index, EventKind.RESTART if earlier else EventKind.HANDSHAKE)

    def _on_outline(self, expected: FrameFormat, frame: Bytes) -> Event | None:
        if self._vertex_counts is None:
            counts = expected.read(frame)
            self._outline_frame, self._vertex_counts = vertices_format(counts), counts
            return None
        self.outline = tuple(np.split(expected.read(frame), self._vertex_counts.cumsum()[:-1]))
        self._outline_frame = self._vertex_counts = None
        return Event(self.index, EventKind.OUTLINE)
