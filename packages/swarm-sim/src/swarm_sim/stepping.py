"""The compiled step: wheels, motion, reward and observation for every world."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from swarm_sim import tick
from swarm_sim.arena import AXLE, GOAL_RADIUS, GOAL_X, GOAL_Y, MAX_WHEEL_CM, RAYS, STANDSTILL, TICK, TICK_COST
from swarm_sim.contacts import find_contacts, is_clear
from swarm_sim.dynamics import next_velocity
from swarm_sim.jit import cached, kernel, source_digest
from swarm_sim.records import SKIP, STEP, Floats, Record, Records, Shapes
from swarm_sim.sensors import RAY_LENGTH, add_noise, sense, to_robot_frame
from swarm_sim.tick import Tick


@kernel
def _wrap(angle: float) -> float:
    return angle if -math.pi < angle <= math.pi else math.pi - (math.pi - angle) % math.tau


@kernel
def _length(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)


@kernel
def _bearing(robot: Record, x: float, y: float) -> np.float32:
    ahead, left = to_robot_frame(robot, x, y)
    degrees = np.float32(math.degrees(math.atan2(left, ahead)))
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
            if robot.left != robot.right:
                _set_heading(robot, robot.heading + (robot.right - robot.left) * (0.01 * TICK / AXLE))


@kernel
def _set_heading(robot: Record, heading: float) -> None:
    heading = _wrap(heading)
    robot.heading, robot.cos, robot.sin = heading, math.cos(heading), math.sin(heading)


@kernel
def _update_positions(world: Record, robots: Records, outline: Floats, corners: Floats) -> None:
    """Updates the positions of the gripping robots, the centre of mass and the `corners` from the payload's pose."""
    cos, sin = math.cos(world.yaw), math.sin(world.yaw)
    world.arm_x, world.arm_y = world.slot_x * cos - world.slot_y * sin, world.slot_x * sin + world.slot_y * cos
    for i in range(len(outline)):
        x, y = outline[i, 0], outline[i, 1]
        corners[i, 0], corners[i, 1] = x * cos - y * sin, x * sin + y * cos
    for i in range(len(robots)):
        robot = robots[i]
        if robot.alive:
            robot.arm_x, robot.arm_y = robot.slot_x * cos - robot.slot_y * sin, robot.slot_x * sin + robot.slot_y * cos
            robot.x, robot.y = world.x + robot.arm_x, world.y + robot.arm_y


@kernel
def _move(world: Record) -> float:
    """Moves the payload and returns the reward that all robots share."""
    dx, dy = world.vx * TICK, world.vy * TICK
    world.x, world.y, world.yaw = world.x + dx, world.y + dy, _wrap(world.yaw + world.spin * TICK)
    moved, goal_x, goal_y = _length(dx, dy), GOAL_X - world.x, GOAL_Y - world.y
    progress: float = (dx * goal_x + dy * goal_y) / (moved * _length(goal_x, goal_y)) if moved >= STANDSTILL else 0.0
    return progress - TICK_COST


@kernel
def _observe(world: Record, robots: Records, readings: Floats, out: Tick, w: int) -> None:
    out.payload[w, 0], out.payload[w, 1], out.payload[w, 2] = world.x, world.y, world.yaw
    out.payload_velocity[w, 0], out.payload_velocity[w, 1] = world.vx, world.vy
    payload_to_goal = _length(GOAL_X - world.x, GOAL_Y - world.y)
    observation, states = out.observation, out.robot_states
    for i in range(len(robots)):
        robot = robots[i]
        observation[w, i, tick.GOAL_DISTANCE] = _length(GOAL_X - robot.x, GOAL_Y - robot.y)
        observation[w, i, tick.GOAL_BEARING] = _bearing(robot, GOAL_X - robot.x, GOAL_Y - robot.y)
        observation[w, i, tick.LEFT_WHEEL], observation[w, i, tick.RIGHT_WHEEL] = robot.left, robot.right
        observation[w, i, tick.PAYLOAD_DISTANCE] = _length(world.x - robot.x, world.y - robot.y)
        observation[w, i, tick.PAYLOAD_BEARING] = _bearing(robot, world.x - robot.x, world.y - robot.y)
        observation[w, i, tick.PAYLOAD_TO_GOAL] = payload_to_goal
        states[w, i, 0], states[w, i, 1] = robot.x, robot.y
        if robot.alive:
            out.alive[w, i] = True
            states[w, i, 2], states[w, i, 3] = world.vx - world.spin * robot.arm_y, world.vy + world.spin * robot.arm_x
        if robot.proximity > 0:
            for k in range(RAYS):
                observation[w, i, tick.FIRST_RAY + k] = readings[i, k]


@kernel
def _sense_all(params: Record, world: Record, robots: Records, shapes: Shapes, readings: Floats) -> None:
    """Sets each gripping robot's `proximity`. Its row of `readings` is valid only if that is above 0."""
    all_clear = not params.senses_team and is_clear(world.x, world.y, params.ring_radius + RAY_LENGTH, shapes)
    for i in range(len(robots)):
        robot = robots[i]
        robot.proximity = 0.0
        if robot.alive and not all_clear:
            robot.proximity = sense(params, robots, i, shapes, readings[i])


@kernel
def _finish_tick(params: Record, world: Record, robots: Records, shared_reward: float, out: Tick, w: int) -> None:
    """Records whether the episode has ended, and the tick's rewards and change of yaw."""
    arrived = (GOAL_X - world.x) ** 2 + (GOAL_Y - world.y) ** 2 < GOAL_RADIUS**2
    world.tick += 1
    world.ended = arrived or world.tick >= params.max_ticks
    out.terminated[w], out.truncated[w] = arrived, world.ended and not arrived
    out.ticks[w] += 1
    out.last_turn[w] = world.spin * TICK
    if out.ticks[w] == 1:
        out.first_turn[w] = out.last_turn[w]
    for i in range(len(robots)):
        if robots[i].alive:
            out.reward[w, i] += (0.0 if world.ended else shared_reward) - robots[i].proximity


def _compile(digest: str) -> Callable[..., None]:
    @cached
    def advance(state: tuple[Records, ...], modes: NDArray[np.int8], increments: Floats, out: Tick) -> None:
        """Steps, observes or skips each world according to `modes`, and fills `out`, which must be zeros."""
        _ = digest  # Capturing it in the closure makes it part of numba's cache key.
        all_params, worlds, all_robots, outlines, all_corners, obstacles, gate_walls, contacts, readings = state
        params = all_params[0]
        for w in range(len(worlds)):
            if modes[w] == SKIP:
                continue
            world, robots, outline, corners = worlds[w], all_robots[w], outlines[w], all_corners[w]
            shapes = (corners, obstacles[w], gate_walls[w])
            if modes[w] == STEP:
                while out.ticks[w] < params.action_repeat and not world.ended:
                    _apply_actions(world, robots, increments[w])
                    touching = find_contacts(params, world, robots, shapes, contacts)
                    world.vx, world.vy, world.spin = next_velocity(params, world, robots, contacts, touching)
                    shared_reward = _move(world)
                    _update_positions(world, robots, outline, corners)
                    _sense_all(params, world, robots, shapes, readings)
                    _finish_tick(params, world, robots, shared_reward, out, w)
            else:
                for i in range(len(robots)):
                    _set_heading(robots[i], robots[i].heading)
                _update_positions(world, robots, outline, corners)
                _sense_all(params, world, robots, shapes, readings)
            _observe(world, robots, readings, out, w)
            if params.noisy:
                add_noise(params, world, out, w)

    return advance


advance = _compile(source_digest())
