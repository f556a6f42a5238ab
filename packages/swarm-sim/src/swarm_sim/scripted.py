"""The scripted baselines. Each robot acts on its own observation, with no messages, memory or map."""

import cmath
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_sim import tick
from swarm_sim.arena import MAX_WHEEL_CM, RAY_RANGE, RAYS, READING_SCALE, TRACTION
from swarm_sim.config import TransportConfig
from swarm_sim.records import Floats
from swarm_sim.steering import wheel_actions

Vectors = NDArray[np.complex128]  # In each robot's frame: the real part is ahead, and the imaginary part to the left.

_RAY_DIRECTIONS = np.exp(1j * (np.arange(RAYS) + 0.5) * math.tau / RAYS)
_FAINTEST = READING_SCALE / RAY_RANGE
# A robot slides along a wall until it heads away from it by more than this cosine.
_LEAVING = -0.3


def drive_to_goal(observation: ArrayLike, config: TransportConfig, *, continuous: bool = False) -> NDArray[Any]:
    """Each robot turns to the goal and drives at full speed, ignoring obstacles. One that cannot sense it idles.

    Takes observations [..., 31 or 33] and returns actions [...], or [..., 2] if continuous.
    """
    obs = _checked(observation, config)
    return wheel_actions(obs, obs[..., tick.GOAL_BEARING], _is_informed(obs), config, continuous)


@dataclass(frozen=True)
class Script:
    """`drive_to_goal`, plus the behaviours whose gains are not 0."""

    align: float = 0.0
    """Turn a polygon's x axis towards the goal: the share of top speed spent on that for each radian of error."""
    avoid: float = 0.0
    """Steer away from what the proximity sensors see."""
    slide: float = 0.0
    """Steer along it, to the left if positive."""
    veer: float = 0.0
    """Degrees to the left of where the robot would otherwise head."""
    follow: float = 0.0
    """Give way to the force at the grip."""
    trust: float = 1.0
    """With `follow`, the weight of the sensed goal against the robot's present motion."""
    cruise: float = 0.0
    """The least share of top speed at which an uninformed robot drives."""

    @classmethod
    def of(cls, config: TransportConfig) -> Self:
        """The behaviours that the task calls for. Among obstacles alone there are none."""
        script = cls(avoid=0.6, slide=1.0) if config.walls else cls()
        if config.rigid_body and (config.walls or (config.use_gate and config.gate_min <= 2 * config.reach)):
            script = replace(script, align=1.0)
        elif config.walls:  # Few of the robots see a wall, and the rest outvote them, so all keep to one side.
            script = replace(script, veer=-60.0)
        if config.force_sensor and (config.informed_robots or config.num_robots) < config.num_robots:
            return replace(script, follow=0.3, trust=5.0)
        return replace(script, follow=1.0) if config.force_sensor and config.bearing_bias else script

    def act(self, observation: ArrayLike, config: TransportConfig, *, continuous: bool = False) -> NDArray[Any]:
        """Takes and returns the same as `drive_to_goal`."""
        if self == Script():
            return drive_to_goal(observation, config, continuous=continuous)
        if self.follow and not config.force_sensor:
            raise ValueError("follow needs force_sensor")
        obs = _checked(observation, config)
        informed = _is_informed(obs)
        goal = _polar(obs, tick.GOAL_DISTANCE, tick.GOAL_BEARING)
        wanted = self._aligning(obs, goal, config) if self.align else _unit(goal)
        wanted = np.where(informed, wanted, self.cruise) * cmath.rect(1, math.radians(self.veer))
        if self.avoid or self.slide:
            wanted = self._past_walls(obs, wanted)
        if self.follow:
            speed = (obs[..., tick.LEFT_WHEEL] + obs[..., tick.RIGHT_WHEEL]) / (2 * MAX_WHEEL_CM)
            force = (obs[..., tick.FORCE_AHEAD] + 1j * obs[..., tick.FORCE_LEFT]) / TRACTION
            heading = _unit(speed + np.where(informed, self.trust, 1) * wanted - self.follow * force)
            wanted = heading * np.where(informed, np.abs(wanted), 1)
        return wheel_actions(obs, np.degrees(np.angle(wanted)), np.minimum(np.abs(wanted), 1), config, continuous)

    def _aligning(self, obs: Floats, goal: Vectors, config: TransportConfig) -> Vectors:
        """The robot's velocity if the payload turned first and then drove. Its distance tells it where it grips."""
        if not (body := config.rigid_body):
            raise ValueError("align needs a payload_shape that is one fixed polygon")
        slots, distance = body[1], obs[..., tick.PAYLOAD_DISTANCE]
        arm = -_polar(obs, tick.PAYLOAD_DISTANCE, tick.PAYLOAD_BEARING)
        axis = arm * slots.conj()[np.abs(distance[..., None] - np.abs(slots)).argmin(axis=-1)]
        forward = _unit(goal + arm)
        error = np.angle((forward * axis.conj()) ** 2) / 2  # Either end may lead.
        turn = np.clip(self.align * error, -1, 1)
        velocity: Vectors = forward * (1 - np.abs(turn)) + 1j * turn * arm / np.abs(slots).max()
        return velocity

    def _past_walls(self, obs: Floats, wanted: Vectors) -> Vectors:
        closeness = 1 - _FAINTEST / np.maximum(obs[..., tick.FIRST_RAY : tick.OBSERVATION_SIZE], _FAINTEST)
        wall = _unit(np.dot(closeness, _RAY_DIRECTIONS))
        sliding = (wanted * wall.conj()).real > _LEAVING
        steered = wanted + closeness.max(axis=-1) * wall * (1j * self.slide * sliding - self.avoid)
        return _unit(steered) * np.abs(wanted)


def _checked(observation: ArrayLike, config: TransportConfig) -> Floats:
    obs = np.asarray(observation, np.float64)
    if obs.shape[-1:] != (size := config.observation_size,):
        raise ValueError(f"an observation has {size} entries, but the shape given is {obs.shape}")
    return obs


def _is_informed(obs: Floats) -> NDArray[np.bool_]:
    return np.asarray(obs[..., [tick.GOAL_DISTANCE, tick.GOAL_BEARING, tick.PAYLOAD_TO_GOAL]].any(axis=-1))


def _unit(vectors: Vectors) -> Vectors:
    """Zero stays zero."""
    return vectors / np.maximum(np.abs(vectors), 1e-9)


def _polar(obs: Floats, distance: int, bearing: int) -> Vectors:
    return np.asarray(obs[..., distance] * np.exp(1j * np.radians(obs[..., bearing])), np.complex128)
