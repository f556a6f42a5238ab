"""The positions of an episode's start, goal and scenery."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import ARENA, WALL_THICKNESS
from swarm_sim.segments import between_segments, to_rectangle, to_segment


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
    goal: tuple[float, float] = ARENA.goal
    goal_radius: float = ARENA.goal_radius
    walls: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 4)))
    """[walls, 4] segments as x0, y0, x1, y1. Their ends are round."""
    wall_thickness: float = WALL_THICKNESS

    @property
    def blocked(self) -> bool:
        """Whether the swarm's outer circle would touch anything on a straight line from the start to the goal."""
        start, to_goal = complex(*self.start), complex(*self.goal) - complex(*self.start)
        end = start + to_goal * (1 - self.goal_radius / max(abs(to_goal), self.goal_radius))
        reach = self.ring_radius + ARENA.robot_radius
        gaps = [to_segment(complex(*centre), start, end) - ARENA.obstacle_radius for centre in self.obstacles]
        gaps += [to_rectangle(start, end, rectangle) for rectangle in self.gate_walls]
        for x0, y0, x1, y1 in self.walls:
            gaps.append(between_segments(start, end, complex(x0, y0), complex(x1, y1)) - self.wall_thickness / 2)
        return min(gaps, default=math.inf) <= reach
