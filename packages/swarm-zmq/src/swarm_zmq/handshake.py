"""A simulator's first messages: the handshake, which fixes every later size, and the prism form's payload outline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import FLOAT, UINT, Array, Bytes, FrameFormat

MAX_ROBOTS, MAX_OBSERVATION_SIZE, MAX_OBSTACLES, MAX_PRISMS = 1024, 256, 1024, 256
MAX_VERTICES = 65_536
ACTIONS_PER_ROBOT, STATS_PER_ROBOT = 3, 4
ACK = b"ok"

_CLASSIC, PRISM_HANDSHAKE = FrameFormat("handshake", FLOAT, 8), FrameFormat("handshake", FLOAT, 9)
HANDSHAKE_FORMATS = {form.size: form for form in (_CLASSIC, PRISM_HANDSHAKE)}

Outline: TypeAlias = Sequence[Array | Sequence[Sequence[float]]]


@dataclass(frozen=True, kw_only=True)
class Handshake:
    robots: int
    observation_size: int = 31
    """31 for foot-bots and 15 for the Khepera IV."""
    obstacles: int = 0
    gate: bool = False
    prisms: int | None = None
    """None in the classic and Khepera forms. Any count, including 0, selects the prism form."""
    distance_scale: float = 15.338
    """Metres from the goal to the arena's farthest corner."""
    alphabet_size: int = 1
    """Part of the message, but unused."""

    def __post_init__(self) -> None:
        for name, value, least, most in (
            ("robots", self.robots, 1, MAX_ROBOTS),
            ("observation_size", self.observation_size, 1, MAX_OBSERVATION_SIZE),
            ("obstacles", self.obstacles, 0, MAX_OBSTACLES),
            ("gate", self.gate, 0, 1),
            ("prisms", self.prisms or 0, 0, MAX_PRISMS),
            ("alphabet_size", self.alphabet_size, 0, 2**24),
        ):
            if not (least <= value <= most and value == int(value)):
                raise ProtocolError(
                    f"the handshake frame gives {name} as {value:g}, expected a whole number from {least} to {most}"
                )
            if getattr(self, name) is not None:  # Counts are sent as floats.
                object.__setattr__(self, name, bool(value) if name == "gate" else int(value))

    @classmethod
    def decode(cls, frame: Bytes) -> Self:
        size = memoryview(frame).nbytes
        if size not in HANDSHAKE_FORMATS:
            raise ProtocolError(f"the handshake frame has {size} bytes, expected {_CLASSIC} or {PRISM_HANDSHAKE}")
        values = HANDSHAKE_FORMATS[size].read(frame).tolist()
        robots, obstacles, obs_size, actions, stats, alphabet, gate, scale, *prisms = values
        for name, value, expected in (("actions", actions, ACTIONS_PER_ROBOT), ("stats", stats, STATS_PER_ROBOT)):
            if value != expected:
                raise ProtocolError(f"the handshake frame gives {value:g} {name} a robot, expected {expected}")
        return cls(
            robots=robots,
            observation_size=obs_size,
            obstacles=obstacles,
            gate=gate,
            prisms=prisms[0] if prisms else None,
            distance_scale=scale,
            alphabet_size=alphabet,
        )

    def encode(self) -> bytes:
        counts = [self.robots, self.obstacles, self.observation_size, ACTIONS_PER_ROBOT, STATS_PER_ROBOT]
        values = [*counts, self.alphabet_size, self.gate, self.distance_scale]
        return _CLASSIC.write(values) if self.prisms is None else PRISM_HANDSHAKE.write([*values, self.prisms])


def counts_format(prisms: int) -> FrameFormat:
    return FrameFormat("vertex counts", UINT, prisms, maximum=MAX_VERTICES)


def vertices_format(counts: Array) -> FrameFormat:
    total = int(counts.sum())
    if total > MAX_VERTICES:
        raise ProtocolError(f"the vertex counts frame adds up to {total} vertices, expected at most {MAX_VERTICES}")
    return FrameFormat("vertices", FLOAT, total, 2)


def encode_outline(prisms: int, outline: Outline) -> list[bytes]:
    """The vertex counts message, then the vertices message."""
    counts = np.array([len(polygon) for polygon in outline])
    vertices = [vertex for polygon in outline for vertex in polygon]
    return [counts_format(prisms).write(counts), vertices_format(counts).write(vertices)]
