"""The compiled step: wheels, motion, reward and observation for every world."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarm_sim import tick
from swarm_sim.arena import (
    AXLE,
    MAX_WHEEL_CM,
    RAYS,
    ROBOT_RADIUS,
    STANDSTILL,
    TICK,
    TICK_COST,
)
from swarm_sim.contacts import find_contacts, has_strays, is_clear, swarm_radius
from swarm_sim.distance_field import Field, interpolate
from swarm_sim.dynamics import solve_tick
from swarm_sim.jit import cached, kernel, source_digest
from swarm_sim.lanes import load, store
from swarm_sim.noise import add_noise
from swarm_sim.records import LANES, SKIP, STEP, Corners, Floats, Record, Records, Scenery
from swarm_sim.sensors import RAY_LENGTH, sense, to_robot_frame
from swarm_sim.tick import Tick

_SLOPES = 16
_ANGLES = np.arctan(np.arange(_SLOPES + 1) / _SLOPES)


@kernel
def _length(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)


@kernel
def _atan2(y: float, x: float) -> float:
    """A tabled angle plus a series for the rest, which is exact to rounding and much faster than the library."""
    low, high = min(abs(x), abs(y)), max(abs(x), abs(y), 1e-300)
    nearest = min(np.uint64(low / high * _SLOPES + 0.5), np.uint64(_SLOPES))
    slope = nearest * (1 / _SLOPES)
    rest = (low - slope * high) / (high + slope * low)
    square = rest * rest
    angle = _ANGLES[nearest] + rest * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square * (1 / 9)))))
    angle = math.pi / 2 - angle if abs(y) > abs(x) else angle
    return math.copysign(math.pi - angle if x < 0 else angle, y)


@kernel
def _bearing(robot: Record, x: float, y: float) -> np.float32:
    ahead, left = to_robot_frame(robot, x, y)
    biased = math.degrees(_atan2(left, ahead)) + robot.bias
    degrees = np.float32(biased - 360 if biased > 180 else biased + 360 if biased < -180 else biased)
    return np.float32(180) if degrees == -180 else degrees


@kernel
def _apply_actions(world: Record, robots: Records, increments: Floats) -> None:
    for i in range(len(robots)):
        robot = robots[i]
        if world.tick >= robot.fail_tick:
            robot.alive, robot.left, robot.right = 0, 0.0, 0.0
        if robot.alive:
            robot.left = min(max(robot.left + increments[i, 0], -MAX_WHEEL_CM), MAX_WHEEL_CM)
            robot.right = min(max(robot.right + increments[i, 1], -MAX_WHEEL_CM), MAX_WHEEL_CM)


@kernel
def _swivel(robots: Records) -> None:
    """Turns each base. As in ARGoS, this follows the tick's motion, which keeps the heading that it began with."""
    for i in range(len(robots)):
        robot = robots[i]
        turn = (robot.right - robot.left) * (0.01 * TICK / AXLE)
        heading, square = robot.heading + turn, turn * turn
        heading = heading - math.tau if heading > math.pi else heading + math.tau if heading <= -math.pi else heading
        # A turn is at most 1/7 rad, where these series are exact to rounding and faster than the library.
        cos = 1 - square * (1 / 2 - square * (1 / 24 - square * (1 / 720 - square * (1 / 40320 - square / 3628800))))
        sin = turn * (1 - square * (1 / 6 - square * (1 / 120 - square * (1 / 5040 - square * (1 / 362880)))))
        robot.heading, robot.cos, robot.sin = (
            heading,
            robot.cos * cos - robot.sin * sin,
            robot.sin * cos + robot.cos * sin,
        )


@kernel
def _rotate_outline(world: Record, outline: Corners, corners: Corners) -> None:
    if outline is not None and corners is not None:
        for i in range(len(outline)):
            x, y = outline[i, 0], outline[i, 1]
            corners[i, 0], corners[i, 1] = x * world.cos - y * world.sin, x * world.sin + y * world.cos


@kernel
def _row(polygons: Floats | None, w: int) -> Corners:
    return None if polygons is None else polygons[w]


@kernel
def _path_progress(world: Record, distances: Field) -> float:
    """How much nearer the goal the tick came, as a share of the most. Without walls, `distances` is empty."""
    x, y = world.x - world.vx * TICK, world.y - world.vy * TICK
    if distances.size:
        before = interpolate(distances, x, y, world.yaw - world.spin * TICK)
        gain = before - interpolate(distances, world.x, world.y, world.yaw)
    else:
        gain = _length(world.goal_x - x, world.goal_y - y) - _length(world.goal_x - world.x, world.goal_y - world.y)
    # The swarm may squeeze into a place that the grid has no way from.
    return gain * (100 / MAX_WHEEL_CM / TICK) if math.isfinite(gain) else 0.0


@kernel
def _shared_reward(params: Record, world: Record, distances: Field) -> float:
    if params.rewards_path:
        return _path_progress(world, distances) - TICK_COST
    dx, dy = world.vx * TICK, world.vy * TICK
    moved, goal_x, goal_y = _length(dx, dy), world.goal_x - world.x, world.goal_y - world.y
    progress: float = (dx * goal_x + dy * goal_y) / (moved * _length(goal_x, goal_y)) if moved >= STANDSTILL else 0.0
    return progress - TICK_COST


@kernel
def _observe(params: Record, world: Record, robots: Records, readings: Floats, out: Tick, w: int) -> None:
    out.payload[w, 0], out.payload[w, 1], out.payload[w, 2] = world.x, world.y, world.yaw
    out.payload_velocity[w, 0], out.payload_velocity[w, 1] = world.vx, world.vy
    out.goal[w, 0], out.goal[w, 1] = world.goal_x, world.goal_y
    payload_to_goal = _length(world.goal_x - world.x, world.goal_y - world.y)
    observation, states = out.observation, out.robot_states
    for i in range(len(robots)):
        robot = robots[i]
        if not robot.uninformed:
            observation[w, i, tick.GOAL_DISTANCE] = _length(world.goal_x - robot.x, world.goal_y - robot.y)
            observation[w, i, tick.GOAL_BEARING] = _bearing(robot, world.goal_x - robot.x, world.goal_y - robot.y)
            observation[w, i, tick.PAYLOAD_TO_GOAL] = payload_to_goal
        observation[w, i, tick.LEFT_WHEEL], observation[w, i, tick.RIGHT_WHEEL] = robot.left, robot.right
        observation[w, i, tick.PAYLOAD_DISTANCE] = _length(world.x - robot.x, world.y - robot.y)
        observation[w, i, tick.PAYLOAD_BEARING] = _bearing(robot, world.x - robot.x, world.y - robot.y)
        states[w, i, 0], states[w, i, 1], out.headings[w, i] = robot.x, robot.y, robot.heading
        if robot.alive:
            out.alive[w, i], states[w, i, 2], states[w, i, 3] = True, robot.vx, robot.vy
            out.net_force[w, 0] += robot.force_x
            out.net_force[w, 1] += robot.force_y
            if params.force_sensor:
                ahead, left = to_robot_frame(robot, robot.force_x, robot.force_y)
                observation[w, i, tick.FORCE_AHEAD], observation[w, i, tick.FORCE_LEFT] = ahead, left
        if robot.proximity > 0:
            for k in range(RAYS):
                observation[w, i, tick.FIRST_RAY + k] = readings[i, k]


@kernel
def _sense_all(
    params: Record, world: Record, robots: Records, corners: Corners, scenery: Scenery, readings: Floats
) -> None:
    """Sets each gripping robot's `proximity`. Its row of `readings` is valid only if that is above 0."""
    reach = swarm_radius(params, robots) + RAY_LENGTH
    strays = has_strays(robots, reach + ROBOT_RADIUS)
    all_clear = not (params.senses_team or strays) and is_clear(world.x, world.y, reach, scenery)
    for i in range(len(robots)):
        robot = robots[i]
        robot.proximity = 0.0
        if robot.alive and not all_clear:
            # A bias is a turret that sits askew on the wheels, so the rays turn with the bearings.
            wheels = robot.cos, robot.sin
            if robot.bias:
                turret = robot.heading - math.radians(robot.bias)
                robot.cos, robot.sin = math.cos(turret), math.sin(turret)
            robot.proximity = sense(params, robots, i, corners, scenery, strays, readings[i])
            robot.cos, robot.sin = wheels


@kernel
def _finish_tick(params: Record, world: Record, robots: Records, distances: Field, out: Tick, w: int) -> None:
    """Records whether the episode has ended, and the tick's rewards and change of yaw."""
    arrived = (world.goal_x - world.x) ** 2 + (world.goal_y - world.y) ** 2 < params.goal_radius**2
    world.tick += 1
    world.ended = arrived or world.tick >= params.max_ticks
    out.terminated[w], out.truncated[w] = arrived, world.ended and not arrived
    out.ticks[w] += 1
    shared_reward = 0.0 if world.ended else _shared_reward(params, world, distances)
    out.last_turn[w] = world.spin * TICK
    if out.ticks[w] == 1:
        out.first_turn[w] = out.last_turn[w]
    for i in range(len(robots)):
        if robots[i].alive:
            out.reward[w, i] += shared_reward - params.proximity_penalty * robots[i].proximity


def _compile(digest: str) -> tuple[Callable[..., None], Callable[..., None]]:
    @cached
    def advance(state: tuple[Any, ...], modes: NDArray[np.int8], increments: Floats, out: Tick) -> None:
        """Steps, observes or skips each world according to `modes`, and fills `out`, which must be zeros."""
        _ = digest  # Capturing it in the closure makes it part of numba's cache key.
        all_params, worlds, robots, outlines, corners, obstacles, gate_walls, walls, distances = state[:9]
        bodies, team, contacts, readings = state[9:]
        params = all_params[0]
        for first in range(0, len(worlds), LANES):
            lanes = min(LANES, len(worlds) - first)
            pending = 0  # A bit for each lane whose world is yet to be observed.
            for k in range(lanes):
                pending |= (modes[first + k] != SKIP) << k
            while pending:
                moving = count = 0
                for k in range(lanes):
                    w = first + k
                    if modes[w] == STEP and pending >> k & 1:
                        world, own, shape = worlds[w], robots[w], _row(corners, w)
                        _apply_actions(world, own, increments[w])
                        load(params, world, own, shape, bodies[k], team, k)
                        found = find_contacts(
                            params, world, own, shape, (obstacles[w], gate_walls[w], walls), contacts[count:]
                        )
                        for i in range(count, count + found):
                            contacts[i].lane = k
                        moving, count = moving + 1, count + found
                if moving:
                    solve_tick(params, bodies, team, contacts, count)
                for k in range(lanes):
                    if not pending >> k & 1:
                        continue
                    w = first + k
                    world, own, shape, stepped = worlds[w], robots[w], _row(corners, w), modes[w] == STEP
                    if stepped:
                        store(world, own, bodies[k], team, k)
                        _swivel(own)
                    _rotate_outline(world, _row(outlines, w), shape)
                    _sense_all(params, world, own, shape, (obstacles[w], gate_walls[w], walls), readings)
                    if stepped:
                        _finish_tick(params, world, own, distances, out, w)
                    if not stepped or world.ended or out.ticks[w] == params.action_repeat:
                        pending ^= 1 << k
                        _observe(params, world, own, readings, out, w)

    @cached
    def disturb(params: Records, worlds: Records, robots: Records, modes: NDArray[np.int8], out: Tick) -> None:
        """Adds the sensors' noise. It is apart from `advance` so that it is compiled only where it is used."""
        _ = digest
        for w in range(len(worlds)):
            if modes[w] != SKIP:
                add_noise(params[0], worlds[w], robots[w], out, w)

    return advance, disturb


advance, disturb = _compile(source_digest())
