"""The positions of an episode's start, obstacles and gate."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import ARENA


@dataclass(frozen=True, eq=False)
class Layout:
    """An episode's scene, for drawing and analysis. Lengths are metres."""

    start: tuple[float, float]
    obstacles: NDArray[np.float64]
    """[M, 2] centres."""
    gate_walls: NDArray[np.float64]
    """[0 or 2, 4] rectangles as x0, y0, x1, y1."""
    payload_radius: float
    ring_radius: float
    """With a polygon, both radii are upper bounds."""
    outline: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 2)))
    """[corners, 2] from the payload's centre at zero yaw. A disc has none."""
    centre_of_mass: tuple[float, float] = (0.0, 0.0)
    """In the same frame."""

    @property
    def blocked(self) -> bool:
        """Whether the swarm's outer circle would touch anything on a straight line from the start to the goal."""
        start, to_goal = complex(*self.start), complex(*ARENA.goal) - complex(*self.start)
        end = start + to_goal * (1 - ARENA.goal_radius / max(abs(to_goal), ARENA.goal_radius))
        reach = self.ring_radius + ARENA.robot_radius
        gaps = [_to_segment(complex(*centre), start, end) - ARENA.obstacle_radius for centre in self.obstacles]
        for x0, y0, x1, y1 in self.gate_walls:
            corners = [complex(x0, y0), complex(x1, y0), complex(x1, y1), complex(x0, y1)]
            gaps += [_between_segments(start, end, corners[side - 1], corners[side]) for side in range(4)]
        return min(gaps, default=math.inf) <= reach


def _to_segment(point: complex, a: complex, b: complex) -> float:
    along = 0.0 if a == b else min(max(((point - a) / (b - a)).real, 0.0), 1.0)
    return abs(a + along * (b - a) - point)


def _straddles(a: complex, b: complex, c: complex, d: complex) -> bool:
    """Whether c and d lie on opposite sides of the line through a and b."""
    line = (b - a).conjugate()
    return (line * (c - a)).imag * (line * (d - a)).imag < 0


def _between_segments(a: complex, b: complex, c: complex, d: complex) -> float:
    if _straddles(a, b, c, d) and _straddles(c, d, a, b):
        return 0.0
    return min(_to_segment(a, c, d), _to_segment(b, c, d), _to_segment(c, a, b), _to_segment(d, a, b))
