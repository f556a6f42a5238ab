"""The task's observations, rewards and episode ends, for bodies that another physics engine moves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_sim import arena, tick
from swarm_sim.arena import READING_OFFSET, READING_SCALE, STANDSTILL, TICK_COST
from swarm_sim.config import TransportConfig
from swarm_sim.mask import SensorMask
from swarm_sim.tick import Tick


class Measurement(NamedTuple):
    """The state of one world, in metres and radians."""

    payload: NDArray[Any]
    """x, y, yaw."""
    robots: NDArray[Any]
    """[robots, 3]: x, y, yaw."""
    distances: NDArray[Any]
    """[robots, rays]: from the robot's rim to what each proximity sensor sees."""


class TransportRules:
    """Each `Tick` has one row, and means the same as one of `Transport`. `net_force` is not measured, and is 0."""

    def __init__(self, config: TransportConfig, goal: ArrayLike) -> None:
        self._config, self._goal, self._mask = config, np.array(goal), SensorMask.of(config)
        self._wheels = np.zeros((config.num_robots, 2))
        self._ticks = 0
        self._state: Measurement

    def begin(self, state: Measurement) -> Tick:
        """Starts an episode from this state."""
        self._state, self._wheels[:], self._ticks = state, 0, 0
        row = Tick.zeros(1, self._config.num_robots)
        self._observe(row, before=state)
        return row

    def step(self, increments: NDArray[Any], simulate: Callable[[NDArray[Any]], Measurement]) -> Tick:
        """Adds [robots, 2] cm/s to the wheels on each of `action_repeat` ticks, or until the episode ends.

        `simulate` advances the physics by one tick, with the wheel speeds that it is given in cm/s.
        """
        config, row = self._config, Tick.zeros(1, self._config.num_robots)
        while row.ticks[0] < config.action_repeat and not (row.terminated[0] or row.truncated[0]):
            self._wheels = np.clip(self._wheels + increments, -arena.MAX_WHEEL_CM, arena.MAX_WHEEL_CM)
            before, self._state = self._state, simulate(self._wheels)
            self._ticks += 1
            self._observe(row, before)
            self._add_outcome(row, before)
        return row

    def _observe(self, row: Tick, before: Measurement) -> None:
        payload, robots, distances = self._state
        obs = row.observation[0]
        obs[:, tick.GOAL_DISTANCE], obs[:, tick.GOAL_BEARING] = _polar(robots, self._goal)
        obs[:, tick.LEFT_WHEEL], obs[:, tick.RIGHT_WHEEL] = self._wheels.T
        obs[:, tick.PAYLOAD_DISTANCE], obs[:, tick.PAYLOAD_BEARING] = _polar(robots, payload[:2])
        obs[:, tick.PAYLOAD_TO_GOAL] = math.dist(payload[:2], self._goal)

        in_range = distances <= arena.RAY_RANGE
        obs[:, tick.FIRST_RAY :] = in_range * READING_SCALE / np.maximum(distances + READING_OFFSET, READING_SCALE)
        obs[:, tick.FIRST_RAY :] *= ~self._mask.hides(obs)

        row.alive[0], row.payload[0], row.headings[0], row.goal[0] = True, payload, robots[:, 2], self._goal
        row.payload_velocity[0] = (payload - before.payload)[:2] / arena.TICK
        row.robot_states[0] = np.hstack([robots[:, :2], (robots - before.robots)[:, :2] / arena.TICK])

    def _add_outcome(self, row: Tick, before: Measurement) -> None:
        """Adds this tick's reward, done flags and payload turn to the row."""
        payload = self._state.payload
        motion, to_goal = (payload - before.payload)[:2], self._goal - payload[:2]
        moved, remaining = math.hypot(*motion), math.hypot(*to_goal)
        arrived = remaining < arena.GOAL_RADIUS
        timed_out = not arrived and self._ticks >= self._config.max_ticks
        if not (arrived or timed_out):
            row.reward[0] += (motion @ to_goal / (moved * remaining) if moved >= STANDSTILL else 0) - TICK_COST
        row.reward[0] -= row.observation[0, :, tick.FIRST_RAY :].sum(axis=1)
        row.terminated[0], row.truncated[0] = arrived, timed_out
        row.last_turn[0] = math.remainder(payload[2] - before.payload[2], math.tau)
        row.ticks[0] += 1
        if row.ticks[0] == 1:
            row.first_turn[0] = row.last_turn[0]


def _polar(robots: NDArray[Any], target: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each robot's distance to a point, and its bearing in degrees within (-180, 180]."""
    dx, dy = (target - robots[:, :2]).T
    degrees = (180 - (180 - np.degrees(np.arctan2(dy, dx) - robots[:, 2])) % 360).astype(np.float32)
    return np.hypot(dx, dy), np.where(degrees == -180, 180, degrees)
