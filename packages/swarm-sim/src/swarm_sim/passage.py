"""Whether a scene leaves the swarm a way from its start to the goal."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from swarm_sim.arena import ARENA, HALF_HEIGHT, HALF_WIDTH, OBSTACLE_RADIUS
from swarm_sim.course import Rectangle

Point = tuple[float, float]

_WALLS = -1  # The arena's walls and the gate's are one connected barrier.


def has_way_through(
    start: Point, reach: float, obstacles: Sequence[Point], gate_walls: Sequence[Rectangle], goal: Point = ARENA.goal
) -> bool:
    """Whether a disc of radius `reach` can get from `start`, where it must fit, to the goal. The answer is exact.

    Barriers too close for the disc to pass between are linked. The way is shut if some loop of links separates the
    start from the goal, which is when it crosses the line between them an odd number of times.
    """
    if gate_walls and gate_walls[1][1] - gate_walls[0][3] <= 2 * reach:
        return False
    origin, end = complex(*start), complex(*goal)
    # For each barrier, its group and the parity of the crossings on a path to it from the group's first member.
    groups = {barrier: (barrier, False) for barrier in range(_WALLS, len(obstacles))}
    for a, b, path in _links(2 * reach, [complex(*centre) for centre in obstacles], gate_walls):
        (group, parity), (other_group, other_parity) = groups[a], groups[b]
        odd = parity ^ other_parity ^ (sum(_crosses(origin, end, *leg) for leg in pairwise(path)) % 2 == 1)
        if group != other_group:
            groups |= {each: (group, flag ^ odd) for each, (its, flag) in groups.items() if its == other_group}
        elif odd:
            return False
    return True


def _links(
    width: float, centres: list[complex], gate_walls: Sequence[Rectangle]
) -> Iterator[tuple[int, int, list[complex]]]:
    """Each pair of barriers with at most `width` between them, and a path that joins them."""
    near = width + OBSTACLE_RADIUS
    for i, centre in enumerate(centres):
        x, y = centre.real, centre.imag
        for j in range(i):
            if abs(centre - centres[j]) <= near + OBSTACLE_RADIUS:
                yield i, j, [centre, centres[j]]
        for foot in (complex(-HALF_WIDTH, y), complex(x, -HALF_HEIGHT), complex(x, HALF_HEIGHT)):
            if abs(centre - foot) <= near:
                yield i, _WALLS, [centre, foot]
        for (x0, y0, x1, y1), side in zip(gate_walls, (-1, 1), strict=False):
            foot = complex(min(max(x, x0), x1), min(max(y, y0), y1))
            if abs(centre - foot) <= near:
                yield i, _WALLS, [centre, foot, complex(foot.real, math.copysign(HALF_HEIGHT, side))]


def _crosses(a: complex, b: complex, c: complex, d: complex) -> bool:
    """Whether two segments cross. A point on a line counts as right of it, so a path through one crosses once."""

    def is_left(start: complex, end: complex, point: complex) -> bool:
        return ((end - start).conjugate() * (point - start)).imag > 0

    return is_left(a, b, c) != is_left(a, b, d) and is_left(c, d, a) != is_left(c, d, b)
