"""The payload's outline, which the prism form may send after its handshake: vertex counts, then vertices."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import FLOAT, UINT, Array, FrameFormat

MAX_VERTICES = 65_536

Outline: TypeAlias = Sequence[Array | Sequence[Sequence[float]]]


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
