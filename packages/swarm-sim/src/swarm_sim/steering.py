"""Turns a wanted direction and speed into actions on the wheels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swarm_sim.actions import DISCRETE_INCREMENT
from swarm_sim.arena import AXLE, MAX_WHEEL_CM, TICK
from swarm_sim.config import TransportConfig
from swarm_sim.records import Floats
from swarm_sim.tick import LEFT_WHEEL, RIGHT_WHEEL

# The turn in radians per tick, per cm/s of half the difference between the wheel speeds.
TURN_RATE = 2 * 0.01 * TICK / AXLE


def wheel_actions(
    obs: Floats, bearing: Floats, throttle: NDArray[Any], config: TransportConfig, continuous: bool
) -> NDArray[Any]:
    """The actions that turn each robot to a bearing in degrees, and drive it at a share of top speed."""
    bound, repeat = config.min_max_action if continuous else DISCRETE_INCREMENT, config.action_repeat
    left, right = obs[..., LEFT_WHEEL], obs[..., RIGHT_WHEEL]
    speed, turn = (left + right) / 2, (right - left) / 2

    # Turn at the highest rate from which the wheels can still brake in time, and slow down near the bearing.
    error = np.radians(bearing) / TURN_RATE - turn * repeat / 2
    braking = np.sqrt((bound * repeat / 2) ** 2 + 1.8 * bound * np.abs(error)) - bound * repeat / 2
    target_turn = np.sign(error) * np.minimum(np.minimum(braking, np.abs(error) / max(1.5 * repeat, 4)), MAX_WHEEL_CM)
    target_speed = (MAX_WHEEL_CM - np.abs(target_turn)) * (np.abs(bearing) < 90) * throttle

    # Steering has priority: acceleration gets what is left of the bound on a wheel's change per tick.
    steer = np.clip((target_turn - turn) / repeat, -bound, bound)
    push = np.clip((target_speed - speed) / repeat, np.abs(steer) - bound, bound - np.abs(steer))
    increments = np.stack([push - steer, push + steer], axis=-1)
    if continuous:
        return increments.astype(np.float32)
    choice = np.rint((increments / bound + 1) / 2 * (config.options_per_action - 1)).astype(np.int64)
    return np.asarray(choice[..., 0] * config.options_per_action + choice[..., 1])
