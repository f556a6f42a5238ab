"""The shortest way round a course's walls, on a grid of the payload's poses."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import CELL, HALF_HEIGHT, HALF_WIDTH, OBSTACLE_RADIUS, ROBOT_RADIUS
from swarm_sim.config import TransportConfig
from swarm_sim.course import Course, Rectangle
from swarm_sim.distance_field import SPARE, Field, mark_free, sweep
from swarm_sim.passage import Point

_X, _Y = (np.linspace(-half, half, round(2 * half / CELL) + 1) for half in (HALF_WIDTH, HALF_HEIGHT))
_POINTS = _X[:, None] + 1j * _Y
# Enough steps along the axes to fill every corner of a cell in which the swarm touches a wall.
_LAYERS = 5


def distances_to_goal(config: TransportConfig) -> Field:
    """[x, y, yaw], in metres, where a turn counts as the way that the swarm's outermost point travels.

    Poses far from any with a way to the goal are infinite. Raises ValueError if the start has none.
    """
    corners, robots = config.rigid_body or ((), ())
    return _distances(config.course, config.reach, tuple(corners), tuple(robots))


def check_walls(config: TransportConfig) -> None:
    """Raises ValueError unless they leave a way. Among obstacles, it must fit the outer circle."""
    distances_to_goal(config)
    if config.num_obstacles:
        _distances(config.course, config.reach, (), ())


def circle_passes(course: Course, start: Point, reach: float, obstacles: Sequence[Point]) -> bool:
    """Whether the swarm's outer circle has a way past the course's walls and an episode's obstacles."""
    # The circle fits everywhere in the start region, though not always with the room to spare that the grid asks for.
    free = _free_poses(course, reach, (), ())[..., 0] | _around(course.start)
    for centre in obstacles:
        free &= np.abs(_POINTS - complex(*centre)) >= reach + OBSTACLE_RADIUS + SPARE
    return _leads_from(_solve(course, free[..., None]), (*start, *start))


@lru_cache(maxsize=4)
def _distances(course: Course, reach: float, corners: tuple[complex, ...], robots: tuple[complex, ...]) -> Field:
    field = _solve(course, _free_poses(course, reach, corners, robots))
    if not _leads_from(field, course.start):
        body = "this payload and its robots, however they turn" if corners else f"a swarm {2 * reach:.2f} m wide"
        if not np.isfinite(field).any():
            raise ValueError(f"walls: they leave no room in the goal for {body}. Move it, or raise goal_radius.")
        raise ValueError(
            f"walls: they leave no way from the start to the goal for {body}. A gap needs up to {2 * CELL:g} m to "
            "spare."
        )
    # A swarm may touch a wall, so the distances go on a little way past the poses that have room to spare.
    for _ in range(_LAYERS):
        padded = np.pad(field, ((1, 1), (1, 1), (0, 0)), constant_values=np.inf)
        sides = padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2]
        nearest = np.minimum.reduce([*sides, np.roll(field, 1, axis=2), np.roll(field, -1, axis=2)])
        field = np.where(np.isfinite(field), field, nearest + np.float32(CELL))
    return field


@lru_cache(maxsize=4)
def _free_poses(
    course: Course, reach: float, corners: tuple[complex, ...], robots: tuple[complex, ...]
) -> NDArray[np.bool_]:
    """Without corners, the body is a circle of radius `reach`."""
    yaws = 4 * math.ceil(math.tau * reach / CELL / 4) if corners else 1
    centres = np.array([*corners, *robots] or [0j])
    radii = [0.0] * len(corners) + [ROBOT_RADIUS] * len(robots) or [reach]
    free, walls = np.zeros((yaws, *_POINTS.shape), np.bool_), np.array(course.walls).reshape(-1, 4)
    for step in range(yaws):
        turned = centres * np.exp(1j * math.tau * step / yaws)
        ends = turned[: len(corners)]
        edges = np.column_stack([ends, np.roll(ends, 1)]).view(np.float64)
        mark_free(
            np.column_stack([turned.real, turned.imag, radii]), edges, reach, walls, course.wall_radius, free[step]
        )
    return np.ascontiguousarray(free.transpose(1, 2, 0))


def _solve(course: Course, free: NDArray[np.bool_]) -> Field:
    beyond = (np.abs(_POINTS - complex(*course.goal[:2])) - course.goal_radius)[..., None]
    field: Field = np.where(free & (beyond < 0), beyond, np.inf).astype(np.float32)
    sweep(free, field)
    return field


def _leads_from(field: Field, region: Rectangle) -> bool:
    """Whether a pose in the region's cells has a way. The swarm can move and turn freely within the region."""
    return bool(np.isfinite(field[_around(region)]).any())


def _around(region: Rectangle) -> NDArray[np.bool_]:
    """[x, y]: the points in or near the region. If a start only just clears a wall, one of them has room to spare."""
    x0, y0, x1, y1 = region
    columns, rows = np.abs(_X - _X.clip(x0, x1)) <= CELL + SPARE, np.abs(_Y - _Y.clip(y0, y1)) <= CELL + SPARE
    return np.outer(columns, rows)
