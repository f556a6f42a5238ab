"""The scripted baseline."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_sim.actions import DISCRETE_INCREMENT
from swarm_sim.arena import AXLE, MAX_WHEEL_CM, TICK
from swarm_sim.config import TransportConfig
from swarm_sim.tick import GOAL_BEARING, GOAL_DISTANCE, LEFT_WHEEL, PAYLOAD_TO_GOAL, RIGHT_WHEEL

# The turn in radians per tick, per cm/s of half the difference between the wheel speeds.
TURN_RATE = 2 * 0.01 * TICK / AXLE


def drive_to_goal(observation: ArrayLike, config: TransportConfig, *, continuous: bool = False) -> NDArray[Any]:
    """Each robot turns to the goal and drives at full speed, ignoring obstacles. One that cannot sense it idles.

    Takes observations [..., 31 or 33] and returns actions [...], or [..., 2] if continuous.
    """
    obs = np.asarray(observation, np.float64)
    if obs.shape[-1:] != (size := config.observation_size,):
        raise ValueError(f"an observation has {size} entries, but the shape given is {obs.shape}")
    bound, repeat = config.min_max_action if continuous else DISCRETE_INCREMENT, config.action_repeat
    left, right = obs[..., LEFT_WHEEL], obs[..., RIGHT_WHEEL]
    speed, turn = (left + right) / 2, (right - left) / 2

    # Turn at the highest rate from which the wheels can still brake in time, and slow down near the goal's bearing.
    error = np.radians(obs[..., GOAL_BEARING]) / TURN_RATE - turn * repeat / 2
    braking = np.sqrt((bound * repeat / 2) ** 2 + 1.8 * bound * np.abs(error)) - bound * repeat / 2
    target_turn = np.sign(error) * np.minimum(np.minimum(braking, np.abs(error) / max(1.5 * repeat, 4)), MAX_WHEEL_CM)
    informed = obs[..., [GOAL_DISTANCE, GOAL_BEARING, PAYLOAD_TO_GOAL]].any(axis=-1)
    target_speed = (MAX_WHEEL_CM - np.abs(target_turn)) * (np.abs(obs[..., GOAL_BEARING]) < 90) * informed

    # Steering has priority: acceleration gets what is left of the bound on a wheel's change per tick.
    steer = np.clip((target_turn - turn) / repeat, -bound, bound)
    push = np.clip((target_speed - speed) / repeat, np.abs(steer) - bound, bound - np.abs(steer))
    increments = np.stack([push - steer, push + steer], axis=-1)
    if continuous:
        return increments.astype(np.float32)
    choice = np.rint((increments / bound + 1) / 2 * (config.options_per_action - 1)).astype(np.int64)
    return np.asarray(choice[..., 0] * config.options_per_action + choice[..., 1])
