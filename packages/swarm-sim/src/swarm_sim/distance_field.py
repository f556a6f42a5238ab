"""Compiled code for a grid of the payload's poses [x, y, yaw]: where it fits, and how far each is from the goal."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import CELL, HALF_HEIGHT, HALF_WIDTH
from swarm_sim.contacts import from_segment
from swarm_sim.jit import cached, kernel, source_digest
from swarm_sim.records import Floats

Field: TypeAlias = NDArray[np.float32]

# No part moves more than a cell between neighbouring poses, so if both have this much room, nothing is hit on the way.
SPARE = CELL / 2
_SETTLED = 1e-3


@kernel
def interpolate(field: Field, x: float, y: float, yaw: float) -> float:
    """Linear in all three axes, of which yaw wraps around."""
    columns, rows, yaws = field.shape
    u = min(max((x + HALF_WIDTH) / CELL, 0.0), columns - 1.001)
    v = min(max((y + HALF_HEIGHT) / CELL, 0.0), rows - 1.001)
    w = (yaw / math.tau + 2) * yaws
    i, j, k, total = int(u), int(v), int(w), 0.0
    for corner in range(8):
        di, dj, dk = corner & 1, corner >> 1 & 1, corner >> 2
        weight = (1 - abs(u - i - di)) * (1 - abs(v - j - dj)) * (1 - abs(w - k - dk))
        total += weight * field[i + di, j + dj, (k + dk) % yaws]
    return total


@kernel
def _is_near(x: float, y: float, segments: Floats, i: int, distance: float) -> bool:
    dx, dy = from_segment(x, y, segments, i)
    return dx * dx + dy * dy < distance * distance


@kernel
def _straddles(x0: float, y0: float, x1: float, y1: float, segments: Floats, i: int) -> bool:
    """Whether two points lie on opposite sides of the line through segment i."""
    x, y = segments[i, 0], segments[i, 1]
    dx, dy = segments[i, 2] - x, segments[i, 3] - y
    return bool((dx * (y0 - y) - dy * (x0 - x)) * (dx * (y1 - y) - dy * (x1 - x)) < 0)


@kernel
def _touches_wall(x: float, y: float, discs: Floats, edges: Floats, walls: Floats, i: int, room: float) -> bool:
    for d in range(len(discs)):
        if _is_near(x + discs[d, 0], y + discs[d, 1], walls, i, discs[d, 2] + room):
            return True
    x0, y0, x1, y1 = walls[i, 0] - x, walls[i, 1] - y, walls[i, 2] - x, walls[i, 3] - y
    for e in range(len(edges)):
        if _is_near(x0, y0, edges, e, room) or _is_near(x1, y1, edges, e, room):
            return True
        if _straddles(x0, y0, x1, y1, edges, e) and _straddles(
            x + edges[e, 0], y + edges[e, 1], x + edges[e, 2], y + edges[e, 3], walls, i
        ):
            return True
    return False


@kernel
def _arrival(a: float, b: float, c: float) -> float:
    """Godunov's upwind solution of |gradient| = 1, from the lowest neighbour along each axis."""
    a, b = min(a, b), max(a, b)
    b, c = min(b, c), max(b, c)
    a, b = min(a, b), max(a, b)
    if a + CELL <= b:
        return a + CELL
    value = (a + b + math.sqrt(2 * CELL * CELL - (a - b) ** 2)) / 2
    if value <= c:
        return value
    return (a + b + c + math.sqrt(3 * CELL * CELL - (a - b) ** 2 - (b - c) ** 2 - (a - c) ** 2)) / 3


def _compile(digest: str) -> tuple[Callable[..., None], Callable[..., None]]:
    @cached
    def mark_free(
        discs: Floats, edges: Floats, reach: float, walls: Floats, wall_radius: float, free: NDArray[np.bool_]
    ) -> None:
        """Fills `free` [x, y] for a body of `discs` (x, y, radius) and `edges` whose ends are among the discs."""
        _ = digest  # Capturing it in the closure makes it part of numba's cache key.
        room = wall_radius + SPARE
        for i in range(free.shape[0]):
            for j in range(free.shape[1]):
                x, y, fits = i * CELL - HALF_WIDTH, j * CELL - HALF_HEIGHT, True
                for d in range(len(discs)):
                    edge = discs[d, 2] + SPARE
                    fits &= abs(x + discs[d, 0]) + edge <= HALF_WIDTH and abs(y + discs[d, 1]) + edge <= HALF_HEIGHT
                for w in range(len(walls)):
                    if fits and _is_near(x, y, walls, w, reach + room):
                        fits = not _touches_wall(x, y, discs, edges, walls, w, room)
                free[i, j] = fits

    @cached
    def sweep(free: NDArray[np.bool_], field: Field) -> None:
        """Spreads the finite distances over the free poses by fast sweeping (Zhao, 2005). None is on the border."""
        _ = digest
        columns, rows, yaws = field.shape
        order, changed = 0, True
        while changed:
            changed = False
            for a in range(1, columns - 1):
                i = a if order & 1 else columns - 1 - a
                for b in range(1, rows - 1):
                    j = b if order & 2 else rows - 1 - b
                    for c in range(yaws):
                        k = c if order & 4 else yaws - 1 - c
                        if not free[i, j, k]:
                            continue
                        along_x = min(field[i - 1, j, k], field[i + 1, j, k])
                        along_y = min(field[i, j - 1, k], field[i, j + 1, k])
                        turned = min(field[i, j, k - 1], field[i, j, k + 1 - yaws])
                        if min(along_x, along_y, turned) < field[i, j, k]:
                            value = _arrival(along_x, along_y, turned)
                            changed |= value < field[i, j, k] - _SETTLED
                            field[i, j, k] = min(value, field[i, j, k])
            order += 1

    return mark_free, sweep


mark_free, sweep = _compile(source_digest())
