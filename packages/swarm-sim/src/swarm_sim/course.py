"""What all episodes of a task share: the regions of the start and the goal, and the walls between them."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from swarm_sim.arena import HALF_HEIGHT, HALF_WIDTH, HAZARD_X, OBSTACLE_RADIUS, START_X
from swarm_sim.segments import to_rectangle

Rectangle: TypeAlias = tuple[float, float, float, float]
"""x0, y0, x1, y1, with the lower ends first."""
Segment: TypeAlias = tuple[float, float, float, float]
"""x0, y0, x1, y1."""
_ARENA = (-HALF_WIDTH, -HALF_HEIGHT, HALF_WIDTH, HALF_HEIGHT)


@dataclass(frozen=True)
class Course:
    start: Rectangle
    """The region from which each episode draws the payload's centre."""
    goal: Rectangle
    """The same for the goal's centre."""
    goal_radius: float
    walls: tuple[Segment, ...]
    wall_radius: float
    """A wall is every point this close to its segment."""

    @property
    def shortest_trip(self) -> float:
        """From the nearest start to the edge of the nearest goal, in a straight line."""
        start, goal = self.start, self.goal
        gaps = (max(goal[axis] - start[axis + 2], start[axis] - goal[axis + 2], 0) for axis in (0, 1))
        return math.hypot(*gaps) - self.goal_radius

    def check(self, reach: float, *, hazards: bool) -> None:
        """Raises ValueError unless a swarm of radius `reach` fits at every start and can enter every goal.

        `hazards` is whether episodes draw obstacles or a gate.
        """
        room = (HALF_WIDTH - reach, HALF_HEIGHT - reach)
        for axis, key in enumerate(("start_x", "start_y")):
            if max(map(abs, self.start[axis::2])) > room[axis]:
                raise ValueError(f"{key} must be within ±{room[axis]:.2f}, for a swarm {2 * reach:.2f} m wide to fit")
        for number, (x0, y0, x1, y1) in enumerate(self.walls):
            if to_rectangle(complex(x0, y0), complex(x1, y1), _ARENA) > self.wall_radius:
                raise ValueError(
                    f"walls: wall {number} lies outside the arena, where x is within ±{HALF_WIDTH:g} m and y within "
                    f"±{HALF_HEIGHT:g} m"
                )
            if to_rectangle(complex(x0, y0), complex(x1, y1), self.start) <= reach + self.wall_radius:
                raise ValueError(
                    f"walls: wall {number} is within {reach:.2f} m of a start, where it could touch the swarm. Move "
                    "it, or set start_x and start_y."
                )
        if self.shortest_trip <= 0:
            raise ValueError("goal_radius: a start could lie inside the goal. Lower it, or move them apart.")
        if self.walls and self.goal[:2] != self.goal[2:]:
            raise ValueError("with walls, goal_x and goal_y must each be one number")
        beyond = (max(max(map(abs, self.goal[axis::2])) - room[axis], 0) for axis in (0, 1))
        if math.hypot(*beyond) >= self.goal_radius:
            raise ValueError(
                f"goal_x, goal_y: a swarm {2 * reach:.2f} m wide cannot enter a goal so near the arena's edge. Move "
                "it, or raise goal_radius."
            )
        first_goal = HAZARD_X[1] + OBSTACLE_RADIUS + reach
        if hazards and (self.start[2] > START_X[1] or self.goal[0] < first_goal):
            raise ValueError(
                f"obstacles and the gate lie between x = {HAZARD_X[0]:g} and {HAZARD_X[1]:g}, so with them start_x "
                f"must be at most {START_X[1]:g} and goal_x at least {first_goal:.2f}"
            )
