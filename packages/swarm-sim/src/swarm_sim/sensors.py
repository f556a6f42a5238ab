"""A robot's ring of proximity sensors."""

import math

import numpy as np

from swarm_sim import arena
from swarm_sim.arena import HALF_HEIGHT, HALF_WIDTH, RAYS, READING_OFFSET, READING_SCALE, ROBOT_RADIUS
from swarm_sim.contacts import from_rectangle, from_segment, is_clear
from swarm_sim.jit import kernel
from swarm_sim.mask import TEAM_MARGIN
from swarm_sim.records import Corners, Floats, Record, Records, Scenery

# Rays are cast from the robot's centre, and its radius is subtracted afterwards.
RAY_LENGTH = ROBOT_RADIUS + arena.RAY_RANGE
NEAREST = ROBOT_RADIUS + READING_SCALE - READING_OFFSET  # Anything nearer reads 1.
RAY_COS = np.cos((np.arange(RAYS) + 0.5) * math.tau / RAYS)
RAY_SIN = np.sin((np.arange(RAYS) + 0.5) * math.tau / RAYS)


@kernel
def sense(
    params: Record, robots: Records, index: int, corners: Corners, scenery: Scenery, strays: bool, readings: Floats
) -> float:
    """Returns the sum of one robot's readings, masked as by `SensorMask.hides`, and writes them unless it is 0.

    `strays` is whether a failed robot may be in range. Most loops over rays have no branches, so that they compile to
    vector instructions.
    """
    obstacles, gate_walls, walls = scenery
    robot = robots[index]
    ranges = readings  # Holds each ray's distance until the last loop converts it.
    if not (params.senses_team or strays) and is_clear(robot.x, robot.y, RAY_LENGTH, scenery):
        return 0.0
    for k in range(RAYS):
        ranges[k] = math.inf

    if HALF_WIDTH - abs(robot.x) <= RAY_LENGTH:
        _cast_at_wall(robot, math.copysign(1.0, robot.x), 0.0, HALF_WIDTH - abs(robot.x), ranges)
    if HALF_HEIGHT - abs(robot.y) <= RAY_LENGTH:
        _cast_at_wall(robot, 0.0, math.copysign(1.0, robot.y), HALF_HEIGHT - abs(robot.y), ranges)
    for i in range(len(obstacles)):
        _cast_at_disc(robot, obstacles[i, 0] - robot.x, obstacles[i, 1] - robot.y, arena.OBSTACLE_RADIUS, ranges)
    for i in range(len(gate_walls)):
        _cast_at_rectangle(robot, gate_walls, i, ranges)
    for i in range(len(walls)):
        _cast_at_segment(robot, walls, i, ranges)
    for i in range(len(robots) if strays else 0):
        if not robots[i].alive:
            _cast_at_disc(robot, robots[i].x - robot.x, robots[i].y - robot.y, ROBOT_RADIUS, ranges)

    own = math.sqrt(robot.arm_x * robot.arm_x + robot.arm_y * robot.arm_y)
    inward_x, inward_y = to_robot_frame(robot, -robot.arm_x / own, -robot.arm_y / own)
    mask_cos, team_cos, team = params.mask_cos, params.team_cos, max(own, params.team_radius) + TEAM_MARGIN
    # A masked team matters only where it blocks a ray that would otherwise meet the scenery.
    blockable = params.senses_team
    for k in range(RAYS):
        cos = RAY_COS[k] * inward_x + RAY_SIN[k] * inward_y
        blockable += (ranges[k] <= RAY_LENGTH) & (cos <= mask_cos) & (cos > team_cos)
    if blockable:
        _cast_at_team(params, robots, index, corners, ranges)

    for k in range(RAYS):
        cos, distance = RAY_COS[k] * inward_x + RAY_SIN[k] * inward_y, ranges[k]
        length = distance if distance > NEAREST else NEAREST
        outside = (cos <= team_cos) | (own * own + length * length - 2 * own * length * cos >= team * team)
        reading = READING_SCALE / (length - NEAREST + READING_SCALE)
        readings[k] = reading if (distance <= RAY_LENGTH) & (cos <= mask_cos) & outside else 0.0
    total = 0.0
    for k in range(RAYS):
        total += readings[k]
    return total


@kernel
def _cast_at_team(params: Record, robots: Records, index: int, corners: Corners, ranges: Floats) -> None:
    robot = robots[index]
    if corners is not None:
        for i in range(len(corners)):
            _cast_at_edge(robot, corners, i, ranges)
    elif params.sees_payload:
        _cast_at_disc(robot, -robot.arm_x, -robot.arm_y, params.payload_radius, ranges)
    for place in range(index - params.seen_neighbours, index + params.seen_neighbours + 1):
        other = robots[place if place < len(robots) else place - len(robots)]
        if other.alive and place != index:
            _cast_at_disc(robot, other.x - robot.x, other.y - robot.y, ROBOT_RADIUS, ranges)


@kernel
def to_robot_frame(robot: Record, x: float, y: float) -> tuple[float, float]:
    """Rotates a vector into the robot's frame, where x is ahead and y is to the left."""
    return x * robot.cos + y * robot.sin, y * robot.cos - x * robot.sin


@kernel
def _cast_at_wall(robot: Record, towards_x: float, towards_y: float, distance: float, ranges: Floats) -> None:
    x, y = to_robot_frame(robot, towards_x, towards_y)
    for k in range(RAYS):
        approach = RAY_COS[k] * x + RAY_SIN[k] * y
        hit = distance / approach
        ranges[k] = hit if (approach > 0) & (hit < ranges[k]) else ranges[k]


@kernel
def _cast_at_disc(robot: Record, dx: float, dy: float, radius: float, ranges: Floats) -> None:
    squared = dx * dx + dy * dy
    if squared > (RAY_LENGTH + radius) ** 2:
        return
    x, y = to_robot_frame(robot, dx, dy)
    grazing = max(squared - radius * radius, 0.0)  # The squared length of a ray that grazes the disc.
    for k in range(RAYS):
        along = RAY_COS[k] * x + RAY_SIN[k] * y
        hit = along - math.sqrt(abs(along * along - grazing))
        ranges[k] = hit if (along > 0) & (along * along > grazing) & (hit < ranges[k]) else ranges[k]


@kernel
def _cast_at_edge(robot: Record, corners: Floats, i: int, ranges: Floats) -> None:
    """Casts at the payload's edge that ends at corner i, unless that edge faces away from the robot."""
    x0, y0 = to_robot_frame(robot, corners[i, 0] - robot.arm_x, corners[i, 1] - robot.arm_y)
    x1, y1 = to_robot_frame(robot, corners[i - 1, 0] - robot.arm_x, corners[i - 1, 1] - robot.arm_y)
    area = x0 * y1 - y0 * x1
    if area <= 0:
        return
    for k in range(RAYS):
        past, short = x0 * RAY_SIN[k] - y0 * RAY_COS[k], y1 * RAY_COS[k] - x1 * RAY_SIN[k]
        hit = area / (past + short)
        ranges[k] = hit if (past >= 0) & (short >= 0) & (hit < ranges[k]) else ranges[k]


@kernel
def _cast_at_rectangle(robot: Record, rectangles: Floats, i: int, ranges: Floats) -> None:
    dx, dy = from_rectangle(robot.x, robot.y, rectangles, i)
    if dx * dx + dy * dy > RAY_LENGTH * RAY_LENGTH:
        return
    for k in range(RAYS):
        per_x = 1 / (RAY_COS[k] * robot.cos - RAY_SIN[k] * robot.sin)
        per_y = 1 / (RAY_COS[k] * robot.sin + RAY_SIN[k] * robot.cos)
        x0, x1 = (rectangles[i, 0] - robot.x) * per_x, (rectangles[i, 2] - robot.x) * per_x
        y0, y1 = (rectangles[i, 1] - robot.y) * per_y, (rectangles[i, 3] - robot.y) * per_y
        enters, leaves = max(min(x0, x1), min(y0, y1)), min(max(x0, x1), max(y0, y1))
        if 0 <= enters <= leaves:
            ranges[k] = min(ranges[k], enters)


@kernel
def _cast_at_segment(robot: Record, walls: Floats, i: int, ranges: Floats) -> None:
    """Casts at a wall's two round ends, and at the flat side that faces the robot."""
    dx, dy = from_segment(robot.x, robot.y, walls, i)
    radius = walls[i, 4]
    if dx * dx + dy * dy > (RAY_LENGTH + radius) ** 2:
        return
    for end in (0, 2):
        _cast_at_disc(robot, walls[i, end] - robot.x, walls[i, end + 1] - robot.y, radius, ranges)
    x, y = to_robot_frame(robot, walls[i, 0] - robot.x, walls[i, 1] - robot.y)
    dx, dy = to_robot_frame(robot, walls[i, 2] - walls[i, 0], walls[i, 3] - walls[i, 1])
    length = math.sqrt(dx * dx + dy * dy)
    if length == 0:
        return
    dx, dy = dx / length, dy / length
    offset, first = dx * y - dy * x, dx * x + dy * y
    side = offset - math.copysign(radius, offset)
    for k in range(RAYS if abs(offset) > radius else 0):
        hit = side / (dx * RAY_SIN[k] - dy * RAY_COS[k])
        along = hit * (dx * RAY_COS[k] + dy * RAY_SIN[k]) - first
        ranges[k] = hit if (hit > 0) & (along >= 0) & (along <= length) & (hit < ranges[k]) else ranges[k]
