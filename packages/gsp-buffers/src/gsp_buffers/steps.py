"""How one step of experience is packed into a row of float32."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gsp_buffers import arguments


class StepLayout:
    """The columns of a row. `discount` is the factor on the next observation's value: 0 after termination."""

    def __init__(self, observation_size: int, action_size: int | None) -> None:
        size = self.observation_size = arguments.positive("observation_size", observation_size)
        self.action_size = None if action_size is None else arguments.positive("action_size", action_size)
        self.observation = slice(0, size)
        self.next_observation = slice(size, 2 * size)
        self.reward = 2 * size
        self.discount = 2 * size + 1
        self.width = 2 * size + 2 + (self.action_size or 1)
        self.action: int | slice = 2 * size + 2 if action_size is None else slice(2 * size + 2, self.width)

    def pack(
        self,
        observation: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_observation: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        gamma: float,
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Checked rows, and which of them end an episode."""
        observation = arguments.table("observation", observation, self.observation_size)
        count = len(observation)
        action_shape = (count,) if self.action_size is None else (count, self.action_size)
        action = arguments.shaped("action", action, *action_shape)
        terminated = arguments.flags("terminated", terminated, count)
        ended = terminated | arguments.flags("truncated", truncated, count)

        rows = np.empty((count, self.width), np.float32)
        rows[:, self.observation] = observation
        rows[:, self.next_observation] = arguments.shaped("next_observation", next_observation, *observation.shape)
        rows[:, self.reward] = arguments.shaped("reward", reward, count)
        rows[:, self.discount] = np.where(terminated, 0.0, gamma)
        rows[:, self.action] = action
        if not np.isfinite(rows).all():
            for name in ("observation", "action", "reward", "next_observation"):
                arguments.finite(name, rows[:, getattr(self, name)])
        if self.action_size is None and (np.rint(rows[:, self.action]) != action).any():
            raise ValueError("a discrete action must be a whole number within 2**24; set action_size for real ones")
        return rows, ended

    def actions(self, rows: NDArray[np.float32]) -> NDArray[Any]:
        action = rows[..., self.action]
        return action.astype(np.int64) if self.action_size is None else action
