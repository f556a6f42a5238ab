"""The result of a step, and the layout of an observation."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import RAYS

GOAL_DISTANCE, GOAL_BEARING, LEFT_WHEEL, RIGHT_WHEEL, PAYLOAD_DISTANCE, PAYLOAD_BEARING, PAYLOAD_TO_GOAL = range(7)
FIRST_RAY = 7
OBSERVATION_SIZE = FIRST_RAY + RAYS
# A force sensor's readings follow the last ray.
FORCE_AHEAD, FORCE_LEFT = OBSERVATION_SIZE, OBSERVATION_SIZE + 1
FORCE_SIZE = 2


class Tick(NamedTuple):
    """W worlds of R robots after a step. Every step returns new arrays."""

    observation: NDArray[np.float32]
    """[W, R, 31], or 33 wide with a force sensor."""
    reward: NDArray[np.float32]
    """[W, R], summed over the step's ticks. A robot earns nothing from the tick on which it fails."""
    alive: NDArray[np.bool_]
    """[W, R]"""
    terminated: NDArray[np.bool_]
    """[W], the payload reached the goal."""
    truncated: NDArray[np.bool_]
    """[W], time ran out first."""
    first_turn: NDArray[np.float32]
    """[W], the payload's change of yaw over the step's first tick, in radians."""
    last_turn: NDArray[np.float32]
    """[W], the same over its last tick."""
    ticks: NDArray[np.int64]
    """[W], ticks simulated: 0 where an episode has just begun."""
    robot_states: NDArray[np.float32]
    """[W, R, 4]: x, y, vx, vy. A failed robot's velocity reads 0, even while it is pushed."""
    payload: NDArray[np.float32]
    """[W, 3]: x, y, yaw."""
    payload_velocity: NDArray[np.float32]
    """[W, 2]: the velocity of the payload's centre over the step's last tick."""
    headings: NDArray[np.float32]
    """[W, R], in radians."""
    goal: NDArray[np.float32]
    """[W, 2]: x, y."""
    net_force: NDArray[np.float32]
    """[W, 2]: the sum of the grips' forces on the payload along x and y, in newtons, over the step's last tick."""

    @classmethod
    def zeros(cls, worlds: int, robots: int, observation_size: int = OBSERVATION_SIZE) -> Self:
        return cls(
            observation=np.zeros((worlds, robots, observation_size), np.float32),
            reward=np.zeros((worlds, robots), np.float32),
            alive=np.zeros((worlds, robots), np.bool_),
            terminated=np.zeros(worlds, np.bool_),
            truncated=np.zeros(worlds, np.bool_),
            first_turn=np.zeros(worlds, np.float32),
            last_turn=np.zeros(worlds, np.float32),
            ticks=np.zeros(worlds, np.int64),
            robot_states=np.zeros((worlds, robots, 4), np.float32),
            payload=np.zeros((worlds, 3), np.float32),
            payload_velocity=np.zeros((worlds, 2), np.float32),
            headings=np.zeros((worlds, robots), np.float32),
            goal=np.zeros((worlds, 2), np.float32),
            net_force=np.zeros((worlds, 2), np.float32),
        )
