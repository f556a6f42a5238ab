"""The transport task's rules, applied to one CoppeliaSim scene."""

import math
from collections.abc import Callable

import numpy as np

from gsp_agents.environment import Array
from runkit import UsageError
from swarm_app.config import SwarmConfig
from swarm_sim import SensorMask, Tick, arena, tick
from swarm_sim.arena import READING_OFFSET, READING_SCALE
from swarm_sim.episode import Episode
from swarm_sim.stepping import STANDSTILL, TICK_COST
from swarm_zmq.coppeliasim import Connection, Reading, Scene, SceneError

GATE_WALL_LENGTH = 2 * arena.HALF_HEIGHT
"""A wall slides across the arena to leave the gap, and its far end sticks out."""


def open_connection(
    host: str, port: int, timeout: float, should_stop: Callable[[], bool] = lambda: False
) -> Connection:
    try:
        return Connection(host, port, timeout=timeout, should_stop=should_stop)
    except ModuleNotFoundError as error:
        raise UsageError(str(error)) from None
    except ValueError as error:
        raise UsageError(f"host: {error}") from None


class CoppeliaWorld:
    """Each `Tick` has one row, and means what the built-in simulator's does."""

    def __init__(self, config: SwarmConfig, port: int, should_stop: Callable[[], bool]) -> None:
        self._config, self._should_stop = config, should_stop
        self._scene = _open_scene(config, open_connection(config.host, port, config.simulator_timeout, should_stop))
        self._mask = SensorMask.of(config)
        self._goal = np.array(self._scene.goal)
        self._wheels = np.zeros((config.num_robots, 2))
        self._ticks = 0
        self._reading: Reading

    def begin(self, episode: Episode) -> Tick:
        props = list(episode.obstacles)
        if episode.gate_walls:
            (x0, _, x1, gap_from), (_, gap_to, _, _) = episode.gate_walls
            props += [((x0 + x1) / 2, gap_from - GATE_WALL_LENGTH / 2), ((x0 + x1) / 2, gap_to + GATE_WALL_LENGTH / 2)]
        self._reading = self._scene.restart((*episode.start, episode.yaw), props)
        self._wheels[:], self._ticks = 0, 0
        row = Tick.zeros(1, self._config.num_robots)
        self._observe(row, before=self._reading)
        return row

    def step(self, increments: Array) -> Tick:
        """Adds [robots, 2] cm/s to the wheels on each of `action_repeat` ticks, or until the episode ends."""
        config, row = self._config, Tick.zeros(1, self._config.num_robots)
        while row.ticks[0] < config.action_repeat and not (row.terminated[0] or row.truncated[0]):
            if self._should_stop():
                raise InterruptedError("the step was stopped")
            self._wheels = np.clip(self._wheels + increments, -arena.MAX_WHEEL_CM, arena.MAX_WHEEL_CM)
            before, self._reading = self._reading, self._scene.tick(self._wheels / 100 / config.coppelia_wheel_radius)
            self._ticks += 1
            self._observe(row, before)
            self._judge(row, before)
        return row

    def close(self) -> None:
        self._scene.close()

    def _observe(self, row: Tick, before: Reading) -> None:
        payload, robots, distances = self._reading
        seen = row.observation[0]
        seen[:, tick.GOAL_DISTANCE], seen[:, tick.GOAL_BEARING] = _polar(robots, self._goal)
        seen[:, tick.LEFT_WHEEL], seen[:, tick.RIGHT_WHEEL] = self._wheels.T
        seen[:, tick.PAYLOAD_DISTANCE], seen[:, tick.PAYLOAD_BEARING] = _polar(robots, payload[:2])
        seen[:, tick.PAYLOAD_TO_GOAL] = math.dist(payload[:2], self._goal)

        from_rim = distances - self._config.coppelia_sensor_inset
        in_range = from_rim <= arena.RAY_RANGE
        seen[:, tick.FIRST_RAY :] = in_range * READING_SCALE / np.maximum(from_rim + READING_OFFSET, READING_SCALE)
        seen[:, tick.FIRST_RAY :] *= ~self._mask.hides(seen)

        row.alive[0], row.payload[0] = True, payload
        row.payload_velocity[0] = (payload - before.payload)[:2] / arena.TICK
        row.robot_states[0] = np.hstack([robots[:, :2], (robots - before.robots)[:, :2] / arena.TICK])

    def _judge(self, row: Tick, before: Reading) -> None:
        payload = self._reading.payload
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


def _open_scene(config: SwarmConfig, connection: Connection) -> Scene:
    try:
        return Scene(
            connection,
            config.scene_names,
            robots=config.num_robots,
            sensors=arena.RAYS,
            tick=arena.TICK,
            obstacles=config.num_obstacles,
            gate_walls=2 * config.use_gate,
        )
    except SceneError as error:
        connection.close()
        count = {"robot": "num_robots", "obstacle": "num_obstacles", "gate": "use_gate"}.get(error.key or "")
        hint = f" {count} is {str(getattr(config, count)).lower()}." if count else ""
        raise UsageError(f"coppelia_{error}{hint}" if error.key else str(error)) from None
    except BaseException:
        connection.close()
        raise


def _polar(robots: Array, target: Array) -> tuple[Array, Array]:
    """Each robot's distance to a point, and its bearing in degrees within (-180, 180]."""
    dx, dy = (target - robots[:, :2]).T
    degrees = (180 - (180 - np.degrees(np.arctan2(dy, dx) - robots[:, 2])) % 360).astype(np.float32)
    return np.hypot(dx, dy), np.where(degrees == -180, 180, degrees)
