"""The scripted baseline."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_sim.actions import DISCRETE_INCREMENT
from swarm_sim.arena import AXLE, MAX_WHEEL_CM, TICK
from swarm_sim.config import TransportConfig
from swarm_sim.tick import GOAL_BEARING, LEFT_WHEEL, OBSERVATION_SIZE, RIGHT_WHEEL

# Radians a tick for each cm/s of half the difference between the wheels.
TURN_RATE = 2 * 0.01 * TICK / AXLE


def drive_to_goal(observation: ArrayLike, config: TransportConfig, *, continuous: bool = False) -> NDArray[Any]:
    """Each robot turns to the goal and drives at full speed, blind to obstacles.

    Takes observations [..., 31] and returns actions [...], or [..., 2] if continuous.
    """
    seen = np.asarray(observation, np.float64)
    if seen.shape[-1:] != (OBSERVATION_SIZE,):
        raise ValueError(f"an observation has {OBSERVATION_SIZE} entries, but the shape given is {seen.shape}")
    bound, hold = config.min_max_action if continuous else DISCRETE_INCREMENT, config.action_repeat
    left, right = seen[..., LEFT_WHEEL], seen[..., RIGHT_WHEEL]
    speed, turn = (left + right) / 2, (right - left) / 2

    # Turn as fast as still lets the wheels brake in time, and gently once the error could close within two steps.
    error = np.radians(seen[..., GOAL_BEARING]) / TURN_RATE - turn * hold / 2
    braking = np.sqrt((bound * hold / 2) ** 2 + 1.8 * bound * np.abs(error)) - bound * hold / 2
    wanted_turn = np.sign(error) * np.minimum(np.minimum(braking, np.abs(error) / max(1.5 * hold, 4)), MAX_WHEEL_CM)
    wanted_speed = (MAX_WHEEL_CM - np.abs(wanted_turn)) * (np.abs(seen[..., GOAL_BEARING]) < 90)

    # Steering has the first claim on what a wheel can change in a tick.
    steer = np.clip((wanted_turn - turn) / hold, -bound, bound)
    push = np.clip((wanted_speed - speed) / hold, np.abs(steer) - bound, bound - np.abs(steer))
    increments = np.stack([push - steer, push + steer], axis=-1)
    if continuous:
        return increments.astype(np.float32)
    choice = np.rint((increments / bound + 1) / 2 * (config.options_per_action - 1)).astype(np.int64)
    return np.asarray(choice[..., 0] * config.options_per_action + choice[..., 1])
